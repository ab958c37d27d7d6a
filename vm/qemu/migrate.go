package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/unixsock"
)

// stateFile holds a migration stream without the guest's RAM.
const stateFile = "qemu.state"

// skipRAM leaves shared memory out of the stream. Both ends must set it.
var skipRAM = &parameters{Capabilities: []capability{{Name: "x-ignore-shared", State: true}}}

var unthrottled = &parameters{Bandwidth: 1 << 40}

// The stream goes through a socket because that is the one transport that every
// supported QEMU release has.
var viaSocket = &parameters{URI: "unix:" + migrateSocket}

func (i *instance) Save(ctx context.Context, dir string) ([]string, error) {
	listener, err := unixsock.Listen(filepath.Join(i.Dir, migrateSocket))
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()

	err = i.talk(ctx, func(m *monitor) error {
		if err := pauseForSave(ctx, m); err != nil {
			return err
		}
		if err := m.run("migrate-set-parameters", unthrottled); err != nil {
			return err
		}
		if err := startMigration(m, "migrate"); err != nil {
			return err
		}
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		if err := i.receive(ctx, conn, filepath.Join(dir, stateFile)); err != nil {
			return err
		}
		return awaitMigration(ctx, m)
	})
	if err != nil {
		return nil, fmt.Errorf("save device state: %w", err)
	}
	return []string{stateFile}, nil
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

// takeMemory replaces a memory file that others may map.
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
		if err := startMigration(m, "migrate-incoming"); err != nil {
			return err
		}
		conn, err := unixsock.Dial(ctx, filepath.Join(i.Dir, migrateSocket))
		if err != nil {
			return err
		}
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		_, err = io.Copy(conn, f)
		// Closing shows QEMU where a shortened stream ends.
		if err := errors.Join(err, conn.Close()); err != nil {
			return fmt.Errorf("send device state: %w", err)
		}
		return awaitMigration(ctx, m)
	})
}

func startMigration(m *monitor, direction string) error {
	if err := m.run("migrate-set-capabilities", skipRAM); err != nil {
		return err
	}
	return m.run(direction, viaSocket)
}

// awaitMigration waits for success, and for the run state that follows it.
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

// abandonSave ends a save whose caller died or gave up.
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
	// QEMU refuses to save twice in one pause, and only running clears that.
	if now.Status == "postmigrate" {
		if err := m.run("cont", nil); err != nil {
			return err
		}
	}
	return m.run("stop", nil)
}
