package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest/bootfiles"
)

const guestProgram = "torpor-guest"

// BootFiles prepares the guests' kernel, initramfs and modules below dir.
func (s *Settings) BootFiles(ctx context.Context, dir string, log *slog.Logger) (files bootfiles.Files, err error) {
	from := s.Guest
	from.WithModuleDisk = true
	if from.Init == "" {
		from.Init, err = guestInit(ctx, filepath.Join(dir, "guest"), log)
	}
	if err == nil {
		files, err = bootfiles.Build(from, filepath.Join(dir, "boot"))
	}
	if err != nil {
		return files, fmt.Errorf("--guest-kernel, --guest-modules or --guest-init (TORPOR_GUEST_*): %w", err)
	}
	return files, nil
}

// guestInit returns the path of torpor-guest, which is normally beside this program. After `go install` it is
// missing or dynamically linked, so guestInit then builds the same version below dir.
func guestInit(ctx context.Context, dir string, log *slog.Logger) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	beside := filepath.Join(filepath.Dir(self), guestProgram)
	_, unusable := bootfiles.ReadInit(beside)
	if unusable == nil {
		return beside, nil
	}
	info, known := debug.ReadBuildInfo()
	if !known || info.Main.Sum == "" || runtime.GOARCH != "amd64" {
		return "", fmt.Errorf("%w; build %s with CGO_ENABLED=0 GOARCH=amd64, and keep it beside torpor", unusable, guestProgram)
	}

	built := filepath.Join(dir, info.Main.Version, guestProgram)
	if _, err := bootfiles.ReadInit(built); err == nil {
		return built, nil
	}
	target := info.Main.Path + "/cmd/" + guestProgram + "@" + info.Main.Version
	log.Info("building the guests' init", "package", target)
	goProgram, _ := exec.LookPath("go") // sudo leaves Go's usual directory out of PATH.
	cmd := exec.CommandContext(ctx, cmp.Or(goProgram, "/usr/local/go/bin/go"), "install", target)
	cmd.Dir = "/"
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOBIN="+filepath.Dir(built))
	// A systemd service has no writable home for Go's caches.
	if unix.Access(os.Getenv("HOME"), unix.W_OK) != nil {
		cmd.Env = append(cmd.Env, "HOME="+dir)
	}
	output, err := cmd.CombinedOutput()
	if err != nil {
		tail := strings.TrimSpace(string(output[max(0, len(output)-1000):]))
		return "", errors.Join(unusable, fmt.Errorf("build it: %w: %s", err, tail),
			fmt.Errorf("run `CGO_ENABLED=0 go install %s`, and keep the result beside torpor", target))
	}
	return built, nil
}
