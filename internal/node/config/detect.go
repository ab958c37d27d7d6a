package config

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"path/filepath"
	"runtime"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
)

// Capacity returns the Node's capacity, from the settings or else from the host. hugeBytes is the part of the
// detected memory that is set aside as huge pages. It is zero if --node-mem is set, which counts ordinary memory
// only.
func (s *Settings) Capacity() (capacity corev1.ResourceList, hugeBytes int64, err error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, 0, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return nil, 0, err
	}
	disk, _, err := sparse.Space(s.StateDir)
	if err != nil {
		return nil, 0, err
	}
	bytes := func(n uint64) *resource.Quantity { return resource.NewQuantity(int64(n), resource.BinarySI) }
	// A kernel without huge pages lists neither figure.
	pageSize := ptr.Deref(memory.HugepagesizeBytes, 2<<20)
	pages := ptr.Deref(memory.HugePagesTotal, 0)
	hugepages := corev1.ResourceName(corev1.ResourceHugePagesPrefix + bytes(pageSize).String())
	if s.memory == nil {
		hugeBytes = int64(ptr.Deref(memory.HugetlbBytes, pages*pageSize)) // Hugetlb counts pages of every size.
	}
	return corev1.ResourceList{
		corev1.ResourceCPU:              *cmp.Or(s.cpu, resource.NewQuantity(int64(runtime.NumCPU()), resource.DecimalSI)),
		corev1.ResourceMemory:           *cmp.Or(s.memory, bytes(*memory.MemTotalBytes)),
		corev1.ResourceEphemeralStorage: *cmp.Or(s.storage, bytes(uint64(disk))),
		corev1.ResourcePods:             *resource.NewQuantity(int64(s.pods), resource.DecimalSI),
		hugepages:                       *cmp.Or(s.hugepages, bytes(pages*pageSize)),
	}, hugeBytes, nil
}

// BudgetBytes returns how much space saved VMs may take before spare copies are dropped.
func (s *Settings) BudgetBytes() (int64, error) {
	if s.budget != nil {
		return s.budget.Value(), nil
	}
	disk, _, err := sparse.Space(s.StateDir)
	return disk / 2, err
}

// HostAddress returns the source address of the host's default route, or else its first address outside the
// guests' subnet. It sends no packet.
func HostAddress(guests netip.Prefix) (netip.Addr, error) {
	var candidates []net.IP
	if routes, err := netlink.RouteGet(net.IPv4(192, 0, 2, 1)); err == nil && len(routes) > 0 {
		candidates = append(candidates, routes[0].Src)
	}
	all, _ := netlink.AddrList(nil, netlink.FAMILY_ALL) // If this fails, the error below says what to do.
	for _, one := range all {
		candidates = append(candidates, one.IP)
	}
	for _, ip := range candidates {
		if a, _ := netip.AddrFromSlice(ip); a.Unmap().IsGlobalUnicast() && !guests.Contains(a.Unmap()) {
			return a.Unmap(), nil
		}
	}
	return netip.Addr{}, errors.New("cannot detect the host's IP address; set --node-ip (VK_NODE_IP)")
}

// Firmware returns the path of each hypervisor's UEFI firmware, from the settings or else from the distribution.
func (s *Settings) Firmware() map[string]string {
	found := map[string]string{cloudhypervisor.Name: s.cloudFirmware, qemu.Name: s.qemuFirmware}
	for hypervisor, name := range map[string]string{cloudhypervisor.Name: "CLOUDHV.fd", qemu.Name: "OVMF.fd"} {
		installed, _ := filepath.Glob("/usr/share/*/" + name)
		found[hypervisor] = cmp.Or(append([]string{found[hypervisor]}, installed...)...)
	}
	return found
}
