// Package seccomp filters the system calls of a thread and of the programs that it starts.
package seccomp

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// These are the offsets in the kernel's struct seccomp_data, and the bit that marks a call of the x32 interface.
const (
	numberAt, architectureAt, argumentsAt = 0, 4, 16
	x32                                   = 1 << 30
)

// Notify is the action that sends a call to the filter's listener.
const Notify = unix.SECCOMP_RET_USER_NOTIF

// Fail returns the action that fails a call.
func Fail(errno unix.Errno) uint32 { return unix.SECCOMP_RET_ERRNO | uint32(errno) }

// Rule says what happens to one system call. A call that no rule matches is allowed.
type Rule []bpf.Instruction

// Argument is a test of the low half of a call's Nth argument, counted from 0.
type Argument struct {
	N     uint32
	Test  bpf.JumpTest
	Value uint32
}

// When applies the action to every such call whose arguments pass all the tests.
func When(call, action uint32, tests ...Argument) Rule {
	rule := Rule{bpf.LoadAbsolute{Off: numberAt, Size: 4}, bpf.JumpIf{Cond: bpf.JumpEqual, Val: call, SkipFalse: uint8(2*len(tests) + 1)}}
	for n, test := range tests {
		rule = append(rule, bpf.LoadAbsolute{Off: argumentsAt + 8*test.N, Size: 4}, bpf.JumpIf{Cond: test.Test, Val: test.Value, SkipFalse: uint8(2*(len(tests)-n) - 1)})
	}
	return append(rule, bpf.RetConstant{Val: action})
}

// Restrict installs a filter on the calling thread.
func Restrict(rules ...Rule) error {
	_, err := install(0, rules)
	return err
}

// Intercept is like Restrict, and returns the descriptor on which the calls with the action Notify arrive.
func Intercept(rules ...Rule) (*os.File, error) {
	fd, err := install(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, rules)
	if errors.Is(err, unix.EBUSY) {
		return nil, errors.New("install a seccomp filter: the node runs in a container whose manager already intercepts system calls")
	} else if err != nil {
		return nil, err
	}
	return os.NewFile(fd, "the seccomp listener"), nil
}

func install(flags uintptr, rules []Rule) (uintptr, error) {
	// Other interfaces number the calls differently, and would get around the rules.
	native := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: architectureAt, Size: 4}, bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: native, SkipTrue: 2},
		bpf.LoadAbsolute{Off: numberAt, Size: 4}, bpf.JumpIf{Cond: bpf.JumpLessThan, Val: x32, SkipTrue: 1}, bpf.RetConstant{Val: Fail(unix.ENOSYS)},
	}
	for _, rule := range rules {
		program = append(program, rule...)
	}
	code, err := bpf.Assemble(append(program, bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}))
	if err == nil {
		err = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	}
	if err != nil {
		return 0, fmt.Errorf("prepare a seccomp filter: %w", err)
	}
	filter := unix.SockFprog{Len: uint16(len(code)), Filter: (*unix.SockFilter)(unsafe.Pointer(&code[0]))}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return 0, fmt.Errorf("install a seccomp filter: %w", errno)
	}
	return fd, nil
}
