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

// bootFiles keeps them, and whatever it has to build, below dir.
func (s *Settings) BootFiles(ctx context.Context, dir string, log *slog.Logger) (files bootfiles.Files, err error) {
	from := s.Guest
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

// guestInit returns the one beside this program. `go install` leaves none there, or one
// that needs the host's libraries, so it is then built from the same version.
func guestInit(ctx context.Context, dir string, log *slog.Logger) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	beside := filepath.Join(filepath.Dir(self), guestProgram)
	_, unusable := bootfiles.ReadInit(beside)
	info, known := debug.ReadBuildInfo()
	if unusable == nil {
		return beside, nil
	} else if !known || info.Main.Sum == "" || runtime.GOARCH != "amd64" {
		return "", fmt.Errorf("%w; build %s with CGO_ENABLED=0 GOARCH=amd64, and keep it beside torpor", unusable, guestProgram)
	}

	built := filepath.Join(dir, info.Main.Version, guestProgram)
	if _, err := bootfiles.ReadInit(built); err == nil {
		return built, nil
	}
	target := info.Main.Path + "/cmd/" + guestProgram + "@" + info.Main.Version
	log.Info("building the guests' init", "package", target)
	goProgram, _ := exec.LookPath("go") // sudo leaves the usual place out of PATH.
	cmd := exec.CommandContext(ctx, cmp.Or(goProgram, "/usr/local/go/bin/go"), "install", target)
	cmd.Dir, cmd.Env = "/", append(os.Environ(), "CGO_ENABLED=0", "GOBIN="+filepath.Dir(built))
	// A service has no home that Go's caches can be written to.
	if unix.Access(os.Getenv("HOME"), unix.W_OK) != nil {
		cmd.Env = append(cmd.Env, "HOME="+dir)
	}
	if said, err := cmd.CombinedOutput(); err != nil {
		return "", errors.Join(unusable, fmt.Errorf("build it: %w: %s", err, strings.TrimSpace(string(said[max(0, len(said)-1000):]))),
			fmt.Errorf("run `CGO_ENABLED=0 go install %s`, and keep the result beside torpor", target))
	}
	return built, nil
}
