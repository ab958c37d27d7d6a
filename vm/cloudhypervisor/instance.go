package cloudhypervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

// connectTimeout limits a vsock handshake, because a restore can make the guest forget one that was in
// progress.
const connectTimeout = 5 * time.Second

type instance struct {
	*vmproc.Process
	api client
}

func (i *instance) work(name string) string { return filepath.Join(i.Dir, workDir, name) }

// makeExchangeDir makes an empty directory that the hypervisor can write to, and cannot replace.
func (i *instance) makeExchangeDir() (string, error) {
	dir := i.work(exchangeDir)
	var work unix.Stat_t
	if err := errors.Join(unix.Stat(i.work(""), &work), os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return "", err
	}
	return dir, errors.Join(os.Chown(dir, -1, int(work.Gid)), os.Chmod(dir, 0o770))
}

func (i *instance) State(ctx context.Context) (vm.State, error) {
	i.Trim(vmproc.LogFile)
	i.Trim(eventsFile)
	if i.WaitsForDisk(ctx) {
		return vm.Paused, nil
	}
	state, err := i.reported(ctx)
	if state == vm.Running && i.halfPaused() {
		return vm.Paused, nil
	}
	return state, err
}

// WaitsForDisk implements vm.DiskWaiter. The guest's vCPUs keep running while its write waits.
func (i *instance) WaitsForDisk(ctx context.Context) bool { return i.KeepGuard(ctx) }

// halfPaused reports whether a pause was requested and has not been seen to succeed.
func (i *instance) halfPaused() bool {
	_, err := os.Stat(filepath.Join(i.Dir, pausingFile))
	return err == nil
}

// reported returns the state that the hypervisor reports.
func (i *instance) reported(ctx context.Context) (vm.State, error) {
	info, err := get[vmInfo](ctx, i.api, "vm.info")
	refused, answered := errors.AsType[*apiError](err)
	switch {
	case answered && refused.status == http.StatusNotFound:
		// The daemon that started the hypervisor died before it created the VM.
		return vm.Broken, nil
	case err != nil:
		return vm.Unknown, err
	case info.State == "Running":
		return vm.Running, nil
	case info.State == "Paused":
		return vm.Paused, nil
	default:
		return vm.Broken, nil
	}
}

// Pause retries until the VM is paused. The hypervisor waits only one second for a vCPU and thirty for
// a disk, and a slow disk can exceed both. After such a failure the guest is stopped, but the
// hypervisor reports it as running and refuses to resume it.
func (i *instance) Pause(ctx context.Context) error {
	marker := filepath.Join(i.Dir, pausingFile)
	if err := os.WriteFile(marker, nil, 0o600); err != nil {
		return err
	}
	for attempt := 0; ; attempt++ {
		state, err := i.ask(ctx, "vm.pause", vm.Paused)
		if err == nil {
			return os.Remove(marker)
		}
		if state != vm.Running || busy.Sleep(ctx, attempt) != nil {
			return err
		}
	}
}

func (i *instance) Resume(ctx context.Context) error {
	if i.WaitsForDisk(ctx) {
		return vm.ErrDiskFull
	}
	if i.halfPaused() {
		if err := i.Pause(ctx); err != nil {
			return err
		}
	}
	_, err := i.ask(ctx, "vm.resume", vm.Running)
	return err
}

func (i *instance) PressPower(ctx context.Context) error { return i.api.act(ctx, "vm.power-button") }

// GrowDisk implements vm.Grower.
func (i *instance) GrowDisk(ctx context.Context, index int, bytes int64) error {
	return put(ctx, i.api, "vm.resize-disk", diskSize{diskID(index), bytes})
}

// ask requests a change of state. The hypervisor refuses a request for the state that the VM is
// already in, so after an error ask checks whether the VM is in the wanted state.
func (i *instance) ask(ctx context.Context, action string, want vm.State) (state vm.State, err error) {
	err = i.api.act(ctx, action)
	if _, refused := errors.AsType[*apiError](err); refused {
		state, _ = i.reported(ctx)
		if state == want {
			return state, nil
		}
	}
	return state, err
}

func (i *instance) Save(ctx context.Context, dir string) ([]string, error) {
	if err := i.Pause(ctx); err != nil {
		return nil, err
	}
	// The hypervisor needs an existing, empty directory. Its files are complete only when it has
	// answered the request; the event "snapshotted" comes too early.
	theirs, err := i.makeExchangeDir()
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(theirs)
	if err := put(ctx, i.api, "vm.snapshot", snapshotConfig{DestinationURL: exchangeURL}); err != nil {
		return nil, err
	}

	// The hypervisor writes out the RAM only if that is not a shared mapping of the memory file.
	if info, err := os.Lstat(filepath.Join(theirs, snapshotMemoryFile)); err == nil && info.Size() > 0 {
		memoryFile, err := i.MemoryFile()
		if err == nil {
			err = take(filepath.Join(theirs, snapshotMemoryFile), memoryFile)
		}
		if err != nil {
			return nil, err
		}
	}
	private, err := i.Private()
	if err == nil {
		err = take(filepath.Join(theirs, snapshotStateFile), filepath.Join(dir, stateFile))
	}
	if err == nil && private {
		err = forgetRanges(filepath.Join(dir, stateFile))
	}
	if err != nil {
		return nil, err
	}
	return []string{stateFile}, i.WriteMemory(ctx)
}

// take moves a file out of the hypervisor's directory. It fails unless the file is a regular one,
// because a compromised hypervisor could have left a symbolic link.
func take(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	if info, err := os.Lstat(to); err != nil || !info.Mode().IsRegular() {
		return errors.Join(fmt.Errorf("the hypervisor left no plain file as %s", filepath.Base(from)), os.RemoveAll(to))
	}
	// Other VMs may come to share the file, so it must no longer be this hypervisor's.
	return errors.Join(os.Chown(to, os.Geteuid(), os.Getegid()), os.Chmod(to, 0o600))
}

func (i *instance) DialAgent(ctx context.Context) (net.Conn, error) {
	conn, err := unixsock.Dial(ctx, i.work(vsockSocket))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	unwatch := context.AfterFunc(ctx, func() { _ = conn.Close() })

	_, err = fmt.Fprintf(conn, "CONNECT %d\n", guest.VsockPort)
	// Read the reply one byte at a time, so that none of the agent's data after it is consumed.
	var answer strings.Builder
	b := []byte{0}
	for err == nil && b[0] != '\n' && answer.Len() < 32 {
		_, err = conn.Read(b)
		answer.Write(b)
	}
	timedOut := !unwatch()
	if timedOut || err != nil || !strings.HasPrefix(answer.String(), "OK ") {
		return nil, errors.Join(errors.New("the guest's agent does not listen"), err, conn.Close())
	}
	return conn, nil
}
