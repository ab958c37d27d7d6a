package vmproc

// HostAddressBits is the width of a physical address, as hypervisors read it.
// /proc/cpuinfo shows less on a host that encrypts its memory.
func HostAddressBits() int { return int(addressSizes() & 0xff) }

// addressSizes returns EAX of the CPUID leaf 0x80000008, which every x86-64 processor has.
func addressSizes() uint32
