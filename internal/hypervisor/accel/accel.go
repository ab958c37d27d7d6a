// Package accel decides whether guests run under KVM or by emulation.
//
// Being able to open /dev/kvm is not enough, because on some nested hosts guests hang under it. KVM is
// used only after a test guest has answered under it.
package accel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/vm"
)

const (
	verdictVersion = 1
	probeMemory    = 160 << 20
	// probeLimit is the longest time that a test guest may take to answer.
	probeLimit = 3 * time.Minute
)

// Verdict is the outcome of a probe.
type Verdict struct {
	Version int `json:"version"`
	// Boot is the host's boot id. Programs identifies the hypervisor's version and the guest kernel.
	Boot     string `json:"boot"`
	Programs string `json:"programs"`
	// KVM is true if a guest ran under KVM.
	KVM    bool   `json:"kvm"`
	Reason string `json:"reason"`
}

// Probe tests KVM by booting a diskless guest under each of its drivers.
type Probe struct {
	// Emulated may be nil.
	KVM, Emulated vm.Driver
	Files         bootfiles.Files
	// Dir is a directory for the probe's own use.
	Dir string
	Log *slog.Logger
}

// Run returns the verdict, from the cache if it can.
//
// A success is cached until the host reboots, so that a later transient failure cannot switch the node
// to emulation and strand its snapshots. A hang is cached too, because detecting one is slow. Any
// other failure is retried once, and is not cached.
func (p Probe) Run(ctx context.Context) (Verdict, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return Verdict{}, err
	}
	verdict := Verdict{Version: verdictVersion, Boot: strings.TrimSpace(string(boot)), Programs: p.KVM.Platform().Version + " " + filepath.Base(p.Files.Kernel)}
	path := filepath.Join(p.Dir, "verdict.json")
	// If the cached verdict cannot be read, probe again.
	if kept, err := durable.Read[Verdict](path, verdictVersion); err == nil && kept.Boot == verdict.Boot && (kept.KVM || kept.Programs == verdict.Programs) {
		return kept, nil
	}

	p.Log.Info("checking that a guest runs under KVM")
	failure := p.race(ctx)
	if errors.Is(failure, errFailed) {
		failure = p.race(ctx)
	}
	switch {
	case ctx.Err() != nil || errors.Is(failure, errNoGuest):
		return Verdict{}, cmp.Or(ctx.Err(), failure)
	case failure == nil:
		verdict.KVM, verdict.Reason = true, "a test guest ran under KVM"
	default:
		verdict.Reason = failure.Error()
		if errors.Is(failure, errFailed) {
			return verdict, nil
		}
	}
	return verdict, durable.Write(path, verdict)
}

var (
	errNoGuest = errors.New("no test guest runs here")
	errFailed  = errors.New("a test guest failed under KVM")
)

// race boots a guest under KVM and one under emulation, and returns an error if KVM does not work. The
// emulated boot sets the time limit for KVM, so the limit adapts to the host and its load.
func (p Probe) race(ctx context.Context) error {
	var guests sync.WaitGroup
	defer guests.Wait()
	ctx, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	start := func(name string, driver vm.Driver) <-chan error {
		result := make(chan error, 1)
		guests.Go(func() { result <- Boot(ctx, driver, p.Files, filepath.Join(p.Dir, name)) })
		return result
	}
	if p.Emulated == nil {
		if err := <-start("kvm", p.KVM); err != nil {
			return fmt.Errorf("%w: %w", errNoGuest, err)
		}
		return nil
	}
	began := time.Now()
	kvm, emulated := start("kvm", p.KVM), start("emulated", p.Emulated)

	var kvmErr, emulatedErr error
	select {
	case kvmErr = <-kvm:
		if kvmErr != nil {
			emulatedErr = <-emulated
		}
	case emulatedErr = <-emulated:
		var late <-chan time.Time
		if emulatedErr == nil {
			// Give KVM twice as long as emulation took, because a near tie does not prove a hang.
			late = time.After(max(time.Since(began), time.Second))
		}
		select {
		case kvmErr = <-kvm:
		case <-late:
			return fmt.Errorf("a test guest did not answer under KVM within %s, twice what emulation took", time.Since(began).Round(time.Second))
		}
	}
	switch {
	case kvmErr == nil:
		return nil
	case emulatedErr != nil:
		return fmt.Errorf("%w: under KVM: %w; emulated: %w", errNoGuest, kvmErr, emulatedErr)
	default:
		return fmt.Errorf("%w: %w", errFailed, kvmErr)
	}
}

// Boot boots a test guest in dir, and succeeds if its agent answers. It removes the guest and the
// directory afterwards.
func Boot(ctx context.Context, driver vm.Driver, files bootfiles.Files, dir string) error {
	stop := func(instance vm.Instance) {
		// If the guest survives, the next probe adopts and stops it.
		_ = instance.Stop(context.WithoutCancel(ctx))
		instance.Release()
	}
	if left, err := driver.Adopt(ctx, dir); err == nil {
		stop(left)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	console := filepath.Join(dir, "console.log")
	instance, err := driver.Boot(ctx, vm.Spec{
		Dir: dir, CPUs: 1, MemoryBytes: probeMemory, MemoryFile: filepath.Join(dir, "memory"),
		Kernel: files.Kernel, Initramfs: files.Initramfs, Cmdline: guest.DisklessCmdline, ConsoleLog: console,
	})
	if err != nil {
		return err
	}
	defer stop(instance)
	if err := instance.Resume(ctx); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	go func() {
		select {
		case <-instance.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	answered := false
	new(guest.Link).Follow(ctx, instance.DialAgent, guest.Setup{}, func(guest.Status) {
		answered = true
		cancel()
	})
	if !answered {
		said, _ := os.ReadFile(console)
		return fmt.Errorf("it did not answer; its console ends with %q", said[max(0, len(said)-200):])
	}
	return nil
}
