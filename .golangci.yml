version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - gocritic
    - intrange
    - misspell
    - modernize
    - nilerr
    - noctx
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    depguard:
      rules:
        # Imports point down the table in docs/architecture.md. Each rule names what is above its packages, or else what is below.
        node:
          files: ["!$test", "${config-path}/internal/node/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/lab, desc: imports point down}
        plugin:
          files: ["!$test", "${config-path}/internal/plugin/**", "${config-path}/cmd/kubectl-torpor/**", "${config-path}/provider/api/**", "${config-path}/provider/keys/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/, desc: the plugin builds for every system}
          allow:
            - github.com/torpor/torpor/internal/plugin
            - github.com/torpor/torpor/provider/api
            - github.com/torpor/torpor/provider/keys
            - github.com/torpor/torpor/internal/base/units
        provider:
          files: ["!$test", "${config-path}/provider/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/lab, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/node, desc: imports point down}
        machine:
          files: ["!$test", "${config-path}/internal/machine/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/lab, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/node, desc: imports point down}
            - {pkg: github.com/torpor/torpor/provider, desc: imports point down}
        machine-features:
          files: ["!$test", "${config-path}/internal/machine/*/**", "!**/clustertest/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/machine$, desc: a feature does not know the worker}
        lifecycle:
          files: ["!$test", "${config-path}/internal/lifecycle/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/lab, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/node, desc: imports point down}
            - {pkg: github.com/torpor/torpor/provider, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/machine, desc: imports point down}
        back-ends:
          files: ["!$test", "${config-path}/internal/hypervisor/**", "${config-path}/internal/network/**", "!**/taptest/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/lab, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/node, desc: imports point down}
            - {pkg: github.com/torpor/torpor/provider, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/machine, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/lifecycle, desc: imports point down}
        drivers-and-storage:
          files: ["!$test", "${config-path}/vm/**", "${config-path}/netwatch/**", "${config-path}/snapshot/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/internal/lab, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/node, desc: imports point down}
            - {pkg: github.com/torpor/torpor/provider, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/machine, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/lifecycle, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/hypervisor, desc: imports point down}
            - {pkg: github.com/torpor/torpor/internal/network, desc: imports point down}
        guests-and-images:
          files: ["!$test", "${config-path}/internal/image/**", "${config-path}/internal/guest/**", "${config-path}/internal/registry/**", "${config-path}/internal/volume/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/, desc: imports point down}
          allow:
            - github.com/torpor/torpor/internal/image
            - github.com/torpor/torpor/internal/guest
            - github.com/torpor/torpor/internal/registry
            - github.com/torpor/torpor/metrics
            - github.com/torpor/torpor/deploy
            - github.com/torpor/torpor/internal/host
            - github.com/torpor/torpor/internal/base
        metrics-and-deploy:
          files: ["!$test", "${config-path}/metrics/**", "${config-path}/deploy/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/, desc: imports point down}
          allow:
            - github.com/torpor/torpor/metrics
            - github.com/torpor/torpor/deploy
            - github.com/torpor/torpor/internal/host
            - github.com/torpor/torpor/internal/base
        host:
          files: ["!$test", "${config-path}/internal/host/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/, desc: imports point down}
          allow:
            - github.com/torpor/torpor/internal/host
            - github.com/torpor/torpor/internal/base
        base:
          files: ["!$test", "${config-path}/internal/base/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/torpor/torpor/, desc: imports point down}
          allow:
            - github.com/torpor/torpor/internal/base
        only-the-edge-knows-kubernetes:
          files: ["$all", "!${config-path}/cmd/**", "!${config-path}/deploy/**", "!${config-path}/internal/lab/**", "!${config-path}/internal/node/**", "!${config-path}/internal/plugin/**", "!${config-path}/provider/**", "!${config-path}/test/**"]
          deny:
            - {pkg: k8s.io, desc: "only provider, internal/node, internal/plugin, cmd, deploy and the lab know Kubernetes"}
        no-fake-ships:
          files: ["!$test", "!**/taptest/**", "!**/clustertest/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/torpor/torpor/vm/vmtest, desc: "fakes are for tests"}
            - {pkg: github.com/torpor/torpor/internal/network/taptest, desc: "fakes are for tests"}
            - {pkg: github.com/torpor/torpor/internal/machine/ownership/clustertest, desc: "fakes are for tests"}
            - {pkg: github.com/torpor/torpor/test, desc: "it is for tests"}
    forbidigo:
      # The pattern has no type, so that it also matches the rigs that embed a testing.TB.
      forbid:
        - {pattern: '\.Skip(f|Now)?$', msg: "use testenv.Require or testenv.Without, which TORPOR_TEST_NO_SKIP turns into a failure"}
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
