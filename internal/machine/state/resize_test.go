package state

import (
	"testing"

	"github.com/torpor/torpor/internal/machine/spec"
)

func TestAVMFollowsWhatItsPodAsksForAndNotTheNodesDefaults(t *testing.T) {
	const gib = 1 << 30
	has := spec.Size{CPUs: 2, MemoryBytes: 2 * gib, DiskBytes: 8 * gib}
	asks := func(change func(*spec.VM)) spec.VM {
		wanted := spec.VM{Size: has}
		change(&wanted)
		wanted.Asked.Size = wanted.Size
		return wanted
	}
	for name, c := range map[string]struct {
		wanted spec.VM
		want   Resize
	}{
		"no change":     {asks(func(*spec.VM) {}), Resize{Size: has}},
		"a gone pod":    {spec.VM{}, Resize{Size: has}},
		"a larger disk": {asks(func(v *spec.VM) { v.Size.DiskBytes = 9 * gib }), Resize{Size: spec.Size{CPUs: 2, MemoryBytes: 2 * gib, DiskBytes: 9 * gib}}},
		"a smaller one": {asks(func(v *spec.VM) { v.Size.DiskBytes = gib }), Resize{Size: has}},
		"fewer CPUs":    {asks(func(v *spec.VM) { v.Size.CPUs = 1 }), Resize{Size: spec.Size{CPUs: 1, MemoryBytes: 2 * gib, DiskBytes: 8 * gib}}},
		"more CPUs":     {asks(func(v *spec.VM) { v.Size.CPUs = 3 }), Resize{Size: spec.Size{CPUs: 3, MemoryBytes: 2 * gib, DiskBytes: 8 * gib}, NeedsBoot: true}},
		"more memory, with a restart": {
			asks(func(v *spec.VM) { v.Size.MemoryBytes, v.Asked.RestartMemory = 3*gib, "3" }),
			Resize{Size: spec.Size{CPUs: 2, MemoryBytes: 3 * gib, DiskBytes: 8 * gib}, NeedsBoot: true, Reboot: true},
		},
		"a new policy alone":     {asks(func(v *spec.VM) { v.Asked.RestartMemory = "2" }), Resize{Size: has}},
		"more than the node has": {asks(func(v *spec.VM) { v.Size.CPUs, v.Asked.RestartCPU, v.NoResize = 99, "99", "too many" }), Resize{Size: has}},
	} {
		// A machine of an earlier release has not stored what its pod asked for.
		for _, asked := range []*spec.Asked{{Size: has}, nil} {
			if got := (Machine{Size: has, Asked: asked}).ResizeFor(c.wanted); got != c.want {
				t.Errorf("%s, after %v: %+v, want %+v", name, asked, got, c.want)
			}
		}
	}
	elsewhere := spec.VM{Size: spec.Size{CPUs: 4, MemoryBytes: 4 * gib, DiskBytes: 20 * gib}}
	if got := (Machine{Size: has, Asked: &spec.Asked{}}).ResizeFor(elsewhere); got != (Resize{Size: has}) {
		t.Errorf("on a node with other defaults: %+v", got)
	}
}
