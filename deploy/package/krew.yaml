# The script plugin, beside this file, fills in the version and the platforms.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: torpor
spec:
  version: "@VERSION@"
  homepage: https://github.com/torpor/torpor
  shortDescription: Hibernate, checkpoint, fork and move Torpor VMs
  description: |
    Lists the pods that Torpor nodes run as VMs, and hibernates, wakes, checkpoints,
    rolls back, forks, moves and reboots them, with your own rights in the namespace.
  platforms:
