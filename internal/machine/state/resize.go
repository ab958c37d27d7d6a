package state

import (
	"github.com/torpor/torpor/internal/machine/spec"
)

// Resize is what it takes for a VM to have the size that its pod asks for.
type Resize struct {
	// Size is what the VM is to have. Its disk is never smaller than now.
	Size spec.Size
	// NeedsBoot is true if that takes other CPUs or memory, and Reboot if the pod asks for a boot to apply a change.
	NeedsBoot, Reboot bool
}

// LastAsked returns what the machine has been sized for. One of an earlier release did not store that.
func (m Machine) LastAsked(wanted spec.VM) spec.Asked {
	if m.Asked != nil {
		return *m.Asked
	}
	asked := wanted.Asked
	// A fork or clone has the size of its source, whatever its pod says.
	if m.MachineID != "" {
		return asked
	}
	if asked.CPUs != 0 {
		asked.CPUs = m.Size.CPUs
	}
	if asked.MemoryBytes != 0 && m.Size.MemoryBytes != wanted.SizeFor(m.Config).MemoryBytes {
		asked.MemoryBytes = m.Size.MemoryBytes
	}
	if asked.DiskBytes != 0 {
		asked.DiskBytes = m.Size.DiskBytes
	}
	return asked
}

// ResizeFor compares the machine with its pod.
func (m Machine) ResizeFor(wanted spec.VM) Resize {
	was, now, target := m.LastAsked(wanted), wanted.Asked, wanted.SizeFor(m.Config)
	size := m.Size
	// The spec of a pod that is gone has no size, and that of a refused one no size to trust.
	if wanted.Size.CPUs == 0 || wanted.Refusal != "" {
		return Resize{Size: size}
	}
	if now.DiskBytes != was.DiskBytes {
		size.DiskBytes = max(size.DiskBytes, target.DiskBytes)
	}
	if wanted.NoResize != "" {
		return Resize{Size: size}
	}
	if now.CPUs != was.CPUs {
		size.CPUs = target.CPUs
	}
	if now.MemoryBytes != was.MemoryBytes || now.HugePages != was.HugePages {
		size.MemoryBytes, size.HugePages = target.MemoryBytes, target.HugePages
	}
	// A guest can do with more CPUs than it may use, since its cgroups limit it.
	cpu, memory := size.CPUs > m.Size.CPUs, size.MemoryBytes != m.Size.MemoryBytes || size.HugePages != m.Size.HugePages
	asks := func(was, now string, needsBoot bool) bool { return now != "" && (needsBoot || was != "" && was != now) }
	return Resize{
		Size: size, NeedsBoot: cpu || memory,
		Reboot: asks(was.RestartCPU, now.RestartCPU, cpu) || asks(was.RestartMemory, now.RestartMemory, memory),
	}
}

// Resized returns the machine with the CPUs and memory that it gets at a boot.
func (m Machine) Resized(wanted spec.VM) Machine {
	if wanted.Size.CPUs == 0 || wanted.Refusal != "" || wanted.NoResize != "" {
		return m
	}
	size, asked := m.ResizeFor(wanted).Size, wanted.Asked
	// The disk grows only once the guest runs.
	size.DiskBytes, asked.DiskBytes = m.Size.DiskBytes, m.LastAsked(wanted).DiskBytes
	m.Size, m.Asked = size, &asked
	return m
}
