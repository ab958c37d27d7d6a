package vmproc

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/torpor/torpor/vm"
)

var (
	cpuLine = regexp.MustCompile(`(?m)^(vendor_id|cpu family|model|flags)\s*: (.*)$`)
	// instructionSet matches the CPU flags that a guest's programs detect at start and then rely on.
	// Other flags change with the host's kernel and microcode, and are ignored.
	instructionSet = regexp.MustCompile(`^(sse\w*|ssse3|pni|avx\w*|amx_\w+|fma4?|f16c|bmi[12]|abm|adx|popcnt|movbe|cx16|` +
		`v?aes|v?pclmulqdq|sha_ni|gfni|rdrand|rdseed|rdtscp|rdpid|fsgsbase|xsave\w*|clflushopt|clwb|movdir\w+|serialize|pku|pdpe1gb)$`)
)

// HostCPU describes the processor that KVM passes to a guest.
func HostCPU() (name, features string, err error) {
	info, err := os.ReadFile("/proc/cpuinfo")
	name, features = describeCPU(string(info))
	return name, features, err
}

func describeCPU(cpuinfo string) (name, features string) {
	parts := []string{"host"}
	for _, field := range cpuLine.FindAllStringSubmatch(cpuinfo, 4) {
		if field[1] != "flags" {
			parts = append(parts, field[2])
			continue
		}
		flags := slices.DeleteFunc(strings.Fields(field[2]), func(flag string) bool { return !instructionSet.MatchString(flag) })
		slices.Sort(flags)
		features = strings.Join(flags, " ")
	}
	return strings.Join(parts, "-"), features
}

// Compatible checks what every hypervisor requires of a host before it restores saved state there.
func Compatible(saved, here vm.Platform) error {
	vendor := func(p vm.Platform) string {
		name, _, _ := strings.Cut(strings.TrimPrefix(p.CPU, "host-"), "-")
		return name
	}
	offered := strings.Fields(here.Features)
	lacking := slices.DeleteFunc(strings.Fields(saved.Features), func(feature string) bool { return slices.Contains(offered, feature) })
	switch {
	case saved.Hypervisor != here.Hypervisor:
		return Differs("hypervisor", saved.Hypervisor, here.Hypervisor)
	case saved.Accelerator != here.Accelerator:
		return Differs("accelerator", saved.Accelerator, here.Accelerator)
	case vendor(saved) != vendor(here):
		return Differs("processor", saved.CPU, here.CPU)
	case len(lacking) > 0:
		return fmt.Errorf("%w: saved with the processor features %.200q, which this node lacks", vm.ErrIncompatible, strings.Join(lacking, " "))
	case saved.AddressBits > here.AddressBits:
		return fmt.Errorf("%w: saved with %d physical address bits, and this node's processor has %d", vm.ErrIncompatible, saved.AddressBits, here.AddressBits)
	default:
		return nil
	}
}

// Differs returns a vm.ErrIncompatible that names one difference between the saved platform and this
// node.
func Differs(what, there, here string) error {
	return fmt.Errorf("%w: saved with %s %.80q, and this node has %q", vm.ErrIncompatible, what, there, here)
}
