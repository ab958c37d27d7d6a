package guestram

import "golang.org/x/sys/unix"

func mmapIn(r *unix.PtraceRegs) mmapCall {
	return mmapCall{&r.Regs[1], &r.Regs[3], &r.Regs[4], &r.Regs[5], &r.Regs[0]}
}
