package vmproc

import "testing"

func TestOnlyInstructionSetsAreRecorded(t *testing.T) {
	const one = "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: EPYC\nflags\t\t: fpu sse2 ibpb avx512f aes hypervisor ssbd\n\n"
	if name, features := describeCPU(one + one); name != "host-AuthenticAMD-25-1" || features != "aes avx512f sse2" {
		t.Errorf("%s: %s", name, features)
	}
}
