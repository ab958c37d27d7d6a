package guestram

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/seccomp"
)

// Alignment is what the size of the RAM must be a multiple of. That tells its mappings from a hypervisor's others.
const Alignment = 1 << 20

// Mapping changes how one hypervisor maps its memory file.
//
// A seccomp filter stops the hypervisor at each large shared mapping, and a tracer changes the call's flags. The tracer
// detaches once all the RAM is mapped. If it dies before that, the call fails, and so does the start.
type Mapping struct {
	// File is the memory file as the hypervisor opens it, and Bytes its size.
	File  string
	Bytes int64
	// Blank is true if the file holds only zeros. The RAM is then anonymous from the start, which is faster.
	Blank bool

	regions *os.File
}

// Prepare has cmd stop before its first instruction. The caller must then start it on a thread that has called
// Restrict, and call Trace and Close.
func (m *Mapping) Prepare(cmd *exec.Cmd) error {
	fd, err := unix.MemfdCreate(regionsName, unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("make the list of RAM regions: %w", err)
	}
	m.regions = os.NewFile(uintptr(fd), regionsName)
	process.Pass(cmd, regionsFD, m.regions)
	cmd.SysProcAttr.Ptrace = true
	return nil
}

// Close frees what Prepare has made. It must not be called before the hypervisor has mapped its RAM, or has failed.
func (m *Mapping) Close() { _ = m.regions.Close() }

// Restrict installs the filter on the calling thread.
func (m *Mapping) Restrict() error {
	rules := []seccomp.Rule{seccomp.When(unix.SYS_MMAP, unix.SECCOMP_RET_TRACE,
		seccomp.Argument{N: 1, Test: bpf.JumpBitsNotSet, Value: Alignment - 1},
		seccomp.Argument{N: 3, Test: bpf.JumpBitsSet, Value: unix.MAP_SHARED},
		seccomp.Argument{N: 3, Test: bpf.JumpBitsNotSet, Value: unix.MAP_ANONYMOUS})}
	if !m.Blank {
		// With this advice, the first access to a page would read megabytes of the file.
		rules = append(rules, seccomp.When(unix.SYS_MADVISE, seccomp.Fail(unix.EINVAL),
			seccomp.Argument{N: 1, Test: bpf.JumpEqual, Value: uint32(m.Bytes)},
			seccomp.Argument{N: 2, Test: bpf.JumpEqual, Value: unix.MADV_HUGEPAGE}))
	}
	return seccomp.Restrict(rules...)
}

// Trace lets the stopped hypervisor run, and follows it in the background until its RAM is mapped.
func (m *Mapping) Trace(pid int) error {
	file, err := os.Stat(m.File)
	if err != nil {
		return err
	}
	attached := make(chan error, 1)
	go func() {
		// The end of the tracer's thread detaches it from all of the hypervisor's.
		_ = process.OnSpareThread(func() error {
			err := seize(pid)
			attached <- err
			if err != nil {
				return err
			}
			t := tracer{Mapping: m, pid: pid, file: file}
			return t.follow() // After a failure, the hypervisor's call fails too.
		})
	}()
	return <-attached
}

func seize(pid int) error {
	const options = unix.PTRACE_O_TRACESECCOMP | unix.PTRACE_O_TRACECLONE | unix.PTRACE_O_TRACESYSGOOD
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SEIZE, uintptr(pid), 0, options, 0, 0); errno != 0 {
		return fmt.Errorf("trace the hypervisor (this needs CAP_SYS_PTRACE): %w", errno)
	}
	return unix.Kill(pid, unix.SIGCONT)
}

type tracer struct {
	*Mapping
	pid    int
	file   os.FileInfo
	mapped int64
}

// wait waits for a thread, or for any in a process group if the number is negative.
func wait(which int) (thread int, status unix.WaitStatus, err error) {
	for {
		thread, err = unix.Wait4(which, &status, unix.WALL|unix.WNOTHREAD, nil)
		if !errors.Is(err, unix.EINTR) {
			return thread, status, err
		}
	}
}

func (t *tracer) follow() error {
	for t.mapped < t.Bytes {
		thread, status, err := wait(-t.pid)
		if err != nil {
			return err
		}
		if !status.Stopped() {
			continue
		}
		var deliver unix.Signal
		switch event := int(status >> 16); event {
		case 0:
			deliver = status.StopSignal()
		case unix.PTRACE_EVENT_SECCOMP:
			if err := t.rewrite(thread); err != nil {
				// The hypervisor must not go on with a mapping that is not on the list.
				return errors.Join(err, unix.Kill(t.pid, unix.SIGKILL))
			}
		}
		_ = unix.PtraceCont(thread, int(deliver)) // That fails only for a thread that has been killed.
	}
	return nil
}

// rewrite has a thread that is stopped at a call of mmap make it for a private mapping, if it is of the memory file.
func (t *tracer) rewrite(thread int) error {
	var registers unix.PtraceRegs
	if err := unix.PtraceGetRegs(thread, &registers); err != nil {
		return err
	}
	call := mmapIn(&registers)
	file, err := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", t.pid, int32(*call.fd)))
	if err != nil || !os.SameFile(file, t.file) {
		return err
	}
	asked, mapped := *call.flags, region{Bytes: int64(*call.length), Offset: int64(*call.offset)}
	*call.flags = asked&^unix.MAP_TYPE | unix.MAP_PRIVATE | unix.MAP_NORESERVE
	if t.Blank {
		*call.flags |= unix.MAP_ANONYMOUS
	}
	if err := errors.Join(unix.PtraceSetRegs(thread, &registers), unix.PtraceSyscall(thread, 0)); err != nil {
		return err
	}
	if _, status, err := wait(thread); err != nil || status.StopSignal() != unix.SIGTRAP|0x80 {
		return errors.Join(errors.New("the call did not return"), err)
	}
	if err := unix.PtraceGetRegs(thread, &registers); err != nil {
		return err
	}
	// A system call leaves its arguments in their registers, and the program may rely on that.
	*call.flags = asked
	if err := unix.PtraceSetRegs(thread, &registers); err != nil {
		return err
	}
	mapped.Address = int64(*call.result)
	if mapped.Address < 0 {
		return nil // The hypervisor reports the error.
	}
	t.mapped += mapped.Bytes
	return binary.Write(t.regions, binary.LittleEndian, mapped)
}

// mmapCall points to the registers of a call of mmap.
type mmapCall struct{ length, flags, fd, offset, result *uint64 }

// Probe says why a hypervisor that is started as cmd is could not get a private mapping. The program does not run.
func Probe(cmd *exec.Cmd) error {
	cmd.SysProcAttr.Ptrace = true
	err := process.OnSpareThread(func() error { return process.StartStopped(cmd) })
	if err != nil {
		return fmt.Errorf("trace a hypervisor (this needs the system call ptrace): %w", err)
	}
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	return process.OnSpareThread(func() error {
		pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", cmd.Process.Pid))
		if err != nil {
			return err
		}
		defer pagemap.Close()
		if err := unix.PtraceSeize(cmd.Process.Pid); err != nil {
			return fmt.Errorf("trace a hypervisor (this needs CAP_SYS_PTRACE): %w", err)
		}
		return cmd.Process.Kill()
	})
}
