package jail

import (
	"errors"
	"os"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/seccomp"
)

// privateFile is a shared file that the hypervisor will try to open for writing.
type privateFile struct {
	// path is the hypervisor's, and readOnly is what it gets.
	path     string
	readOnly *os.File
}

// SharePrivately is like Share, for a file that the hypervisor maps copy-on-write and yet opens for writing, as QEMU
// does. Its call gets a read-only descriptor, which is enough for such a mapping, so it cannot change what other
// guests map.
func (j *Jail) SharePrivately(path string) string {
	theirs := j.Share(path)
	readOnly, err := os.Open(path)
	if j.err = errors.Join(j.err, err); err == nil {
		j.private, j.opened = &privateFile{theirs, readOnly}, append(j.opened, readOnly)
	}
	return theirs
}

// intercept catches the calls that open a file with no flag but O_RDWR. QEMU opens only its memory that way.
func (p *privateFile) intercept() error {
	listener, err := seccomp.Intercept(seccomp.When(unix.SYS_OPENAT, seccomp.Notify, seccomp.Argument{N: 2, Test: bpf.JumpEqual, Value: unix.O_RDWR}))
	if err == nil {
		go p.serve(listener)
	}
	return err
}

// serve answers calls until the file has been opened, or the hypervisor has exited. Any later such call fails.
func (p *privateFile) serve(file *os.File) {
	defer file.Close()
	listener := seccomp.Listener(file.Fd())
	for {
		events := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, err := unix.Poll(events, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if events[0].Revents&unix.POLLIN == 0 {
			return
		}
		var call seccomp.Request
		if listener.Receive(&call) != nil {
			continue
		}
		if !p.isNamedIn(call) {
			listener.Answer(seccomp.Response{ID: call.ID, Flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE})
			continue
		}
		// Control keeps the descriptor from being closed, and its number from being reused, while it is passed.
		if conn, err := p.readOnly.SyscallConn(); err == nil {
			_ = conn.Control(func(ours uintptr) { // It fails if the start has been given up.
				if fd, err := listener.Give(call.ID, ours); err == nil {
					listener.Answer(seccomp.Response{ID: call.ID, Value: fd})
				}
			})
		}
		return
	}
}

func (p *privateFile) isNamedIn(call seccomp.Request) bool {
	name := make([]byte, len(p.path)+1)
	_, err := unix.ProcessVMReadv(int(call.Thread), []unix.Iovec{{Base: &name[0], Len: uint64(len(name))}}, []unix.RemoteIovec{{Base: uintptr(call.Args[1]), Len: len(name)}}, 0)
	return err == nil && string(name) == p.path+"\x00"
}
