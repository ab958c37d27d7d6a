package guestram

import "golang.org/x/sys/unix"

func mmapIn(r *unix.PtraceRegs) mmapCall { return mmapCall{&r.Rsi, &r.R10, &r.R8, &r.R9, &r.Rax} }
