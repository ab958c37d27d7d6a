package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// stateFile holds a migration stream without the guest's RAM.
const stateFile = "qemu.state"

// skipRAM leaves shared memory out of the migration stream. Both the save and the restore must set it.
var skipRAM = &parameters{Capabilities: []capability{{Name: "x-ignore-shared", State: true}}}

// overStream names the socket that connectStream gives to QEMU.
var overStream = &parameters{URI: "fd:stream"}

var unthrottled = &parameters{Bandwidth: 1 << 40}

func (i *instance) Save(ctx context.Context, dir string) ([]string, error) {
	err := i.talk(ctx, func(m *monitor) error {
		if err := pauseForSave(ctx, m); err != nil {
			return err
		}
		if err := m.run("migrate-set-parameters", unthrottled); err != nil {
			return err
		}
		if err := i.migrateTo(ctx, m, filepath.Join(dir, stateFile)); err != nil {
			return err
		}
		return awaitMigration(ctx, m)
	})
	if err != nil {
		return nil, fmt.Errorf("save device state: %w", err)
	}
	return []string{stateFile}, i.WriteMemory(ctx)
}

// migrateTo starts a migration and stores its stream. It begins to read before it sends "migrate", because
// QEMU may block on a full socket while it holds the lock that it needs to answer that command.
func (i *instance) migrateTo(ctx context.Context, m *monitor, path string) error {
	conn, err := connectStream(m)
	if err != nil {
		return err
	}
	var receiving errgroup.Group
	receiving.Go(func() error { return i.receive(ctx, conn, path) })
	if err := m.run("migrate", overStream); err != nil {
		// QEMU keeps its end open after a refusal.
		_ = conn.Close()
		_ = receiving.Wait() // The refusal is the cause of any error here.
		return err
	}
	return receiving.Wait()
}

func (i *instance) receive(ctx context.Context, conn net.Conn, path string) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	private, err := i.Private()
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if private {
		err = i.takeMemory(conn, f)
	} else {
		_, err = io.Copy(f, conn)
	}
	return errors.Join(err, f.Close())
}

// takeMemory saves the RAM of a copy-on-write guest to a new file, and renames that over the memory
// file. Other VMs that map the old file are not affected.
func (i *instance) takeMemory(stream io.Reader, state io.Writer) error {
	shared, err := i.MemoryFile()
	if err != nil {
		return err
	}
	own, err := os.OpenFile(filepath.Join(i.Dir, draftFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(split(stream, state, own), own.Close()); err != nil {
		return errors.Join(err, os.Remove(own.Name()))
	}
	return os.Rename(own.Name(), shared)
}

// load feeds saved device state to a QEMU started with "-incoming defer".
func (i *instance) load(ctx context.Context, dir string) error {
	f, err := os.Open(filepath.Join(dir, stateFile))
	if err != nil {
		return err
	}
	defer f.Close()
	return i.talk(ctx, func(m *monitor) error {
		conn, err := connectStream(m)
		if err != nil {
			return err
		}
		if err := m.run("migrate-incoming", overStream); err != nil {
			return errors.Join(err, conn.Close())
		}
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		_, err = io.Copy(conn, f)
		// Closing the connection makes QEMU fail on a truncated stream instead of waiting for more.
		if err := errors.Join(err, conn.Close()); err != nil {
			return fmt.Errorf("send device state: %w", err)
		}
		return awaitMigration(ctx, m)
	})
}

// connectStream prepares a migration over a socket pair, and returns the driver's end. QEMU is handed a
// connected socket because it finishes connecting only when its main loop is idle, and that loop spins
// once a tap has been deleted.
func connectStream(m *monitor) (net.Conn, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	ours := os.NewFile(uintptr(pair[0]), "the migration stream")
	defer ours.Close()
	defer unix.Close(pair[1])
	if err := m.run("migrate-set-capabilities", skipRAM); err != nil {
		return nil, err
	}
	if _, err := m.call("getfd", &parameters{Descriptor: "stream"}, pair[1]); err != nil {
		return nil, err
	}
	return net.FileConn(ours)
}

// awaitMigration waits until the migration has succeeded and QEMU has left its migration run state.
func awaitMigration(ctx context.Context, m *monitor) error {
	err := poll.Until(ctx, func() (bool, error) {
		now, err := m.call("query-migrate", nil)
		if now.Status == "failed" || now.Status == "cancelled" {
			return false, fmt.Errorf("migration %s: %s", now.Status, now.Error)
		}
		return now.Status == "completed", err
	})
	if err != nil {
		return err
	}
	return awaitRunState(ctx, m)
}

func awaitRunState(ctx context.Context, m *monitor) error {
	return poll.Until(ctx, func() (bool, error) {
		now, err := m.call("query-status", nil)
		return now.Status != "finish-migrate" && now.Status != "inmigrate", err
	})
}

// abandonSave cancels a migration left over from a Save whose caller died or timed out.
func abandonSave(ctx context.Context, m *monitor) error {
	err := poll.Until(ctx, func() (bool, error) {
		now, err := m.call("query-migrate", nil)
		switch now.Status {
		case "", "none", "completed", "failed", "cancelled":
			return true, err
		default:
			return false, m.run("migrate_cancel", nil)
		}
	})
	if err != nil {
		return err
	}
	return awaitRunState(ctx, m)
}

func pauseForSave(ctx context.Context, m *monitor) error {
	if err := abandonSave(ctx, m); err != nil {
		return err
	}
	now, err := m.call("query-status", nil)
	if err != nil {
		return err
	}
	// QEMU refuses to save twice in one pause, so the guest has to run briefly first.
	if now.Status == "postmigrate" {
		if err := m.run("cont", nil); err != nil {
			return err
		}
	}
	return m.run("stop", nil)
}
