package node

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/vm/vmproc"
)

// machineConfig opens the storage and the cgroup that VMs need. The caller adds the network, the drivers and
// the metrics.
func (d *daemon) machineConfig(ctx context.Context, guests netip.Prefix) (c machine.Config, err error) {
	c = machine.Config{
		Dir:             d.VMDir(),
		DeviceDir:       d.DeviceDir(),
		Node:            d.Node.Name,
		Remote:          d.Remote,
		Firmware:        d.Firmware(),
		AddressWarning:  d.AddressWarning,
		AddressDeadline: d.AddressDeadline,
		CloneDirs:       d.CloneDirs,
		Orphans:         machine.OrphanPolicy(d.Orphans),
		ReviewEvery:     d.ReviewEvery,
		KeepUnclaimed:   d.KeepUnclaimed,
		IdleMilliCPU:    d.IdleCPU.MilliValue(),
		Hypervisors:     gc.HostHypervisors,
		FreeMemory:      hoststat.FreeMemory,
		SpareMemory:     hoststat.SpareMemory,
		Reserve:         sparse.Reserve,
		CheckLazy:       d.CheckLazyPull,
		PullSecret:      func(namespace, name string) authn.Keychain { return provider.PullSecret(d.client, namespace, name) },
		Log:             d.log,
	}
	c.Cluster, err = d.Cluster()
	if err != nil {
		return c, err
	}
	c.Checkpoints = provider.NewCatalog(d.api)
	c.Budget, err = d.BudgetBytes()
	if err != nil {
		return c, err
	}
	c.Boot, err = d.BootFiles(ctx, d.StateDir, d.log)
	if err != nil {
		return c, err
	}
	registries := registry.New(registry.Options{Insecure: d.Registry.Insecure, ExtraCAs: d.Registry.ExtraCAs, Fence: d.Fence(guests)})
	images, err := image.Open(filepath.Join(d.StateDir, "images"), registries)
	if err != nil {
		return c, err
	}
	c.Images, c.ImageDisk = images, images.Disk
	if err := vmproc.CheckPrivateRAM(); err != nil {
		d.log.Warn("guests that change much memory run slowly, and each hibernation reads all of it", "reason", err)
	}
	c.Templates, err = templates.Open(filepath.Join(d.StateDir, "templates"))
	if err != nil {
		return c, err
	}
	c.Cgroups, err = d.cgroups()
	return c, err
}

// cgroups opens the cgroup for hypervisors. A failure is fatal only if --cgroup names the cgroup.
func (d *daemon) cgroups() (cgroup.Tree, error) {
	if d.Cgroup == hypervisor.Off {
		return "", nil
	}
	var tree cgroup.Tree
	var err error
	if filepath.Dir(d.CgroupPath()) == config.DelegatedCgroup {
		err = cgroup.Vacate(config.DelegatedCgroup)
	}
	if err == nil {
		tree, err = cgroup.Open(d.CgroupPath())
	}
	if err != nil && d.Cgroup != "" {
		return "", fmt.Errorf("--cgroup (TORPOR_CGROUP): %w", err)
	}
	if err != nil {
		d.log.Warn("hypervisors get no cgroups, so CPU and memory limits are not enforced", "reason", err)
	}
	return tree, nil
}
