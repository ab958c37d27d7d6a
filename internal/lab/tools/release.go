package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// releaseCommit is the oldest release. Every later one must take over its VMs.
const releaseCommit = "ba9b68e0432bbbfecec2061a4f28f2f331796c7b"

// releaseName is the abbreviated commit, for messages and for the directory in the cache.
var releaseName = releaseCommit[:7]

func (c Cache) releaseDir() string { return c.path("release-" + releaseName) }

// OldestRelease returns the directory with torpor and torpor-guest of the oldest supported release.
func (c Cache) OldestRelease() (string, error) {
	if !exists(c.releaseDir()) {
		return "", fmt.Errorf("missing: the programs of commit %s; `torpor-lab install` builds them "+
			"in a clone of Torpor that has this commit, and `git fetch --unshallow` adds it to a shallow clone", releaseName)
	}
	return c.releaseDir(), nil
}

// InstallOldestRelease builds the oldest supported release from the history of the Git repository that holds dir.
// Only the upgrade test needs it, so a directory without that history gets a notice and no error.
func (c Cache) InstallOldestRelease(ctx context.Context, dir string, out io.Writer) error {
	_, missing := c.OldestRelease()
	if missing == nil {
		return nil
	}
	gitDir, err := output(exec.CommandContext(ctx, "git", "-C", dir, "rev-parse", "--absolute-git-dir"))
	repository := "--git-dir=" + strings.TrimSpace(gitDir)
	if err == nil {
		_, err = output(exec.CommandContext(ctx, "git", repository, "cat-file", "-e", releaseCommit+"^{commit}"))
	}
	if err != nil {
		fmt.Fprintf(out, "The upgrade test cannot run: %v\n%s\n", missing, strings.TrimSpace(err.Error()))
		return nil
	}
	return c.install(ctx, out, []tool{{"Torpor " + releaseName, "this repository's history (compiled here)", false, func(ctx context.Context) error {
		return c.buildRelease(ctx, repository)
	}}})
}

// buildRelease renames the programs into place last, so that an interrupted build does not count as installed.
func (c Cache) buildRelease(ctx context.Context, repository string) error {
	work := c.releaseDir() + ".partial"
	if err := errors.Join(os.RemoveAll(work), os.Mkdir(work, 0o755)); err != nil {
		return err
	}
	defer os.RemoveAll(work)
	for _, line := range [][]string{
		{"git", repository, "archive", "--output=source.tar", releaseCommit},
		{"tar", "--extract", "--no-same-owner", "--file=source.tar"},
		{"go", "build", "-buildvcs=false", "-ldflags=-s", "-o", "programs/", "./cmd/torpor", "./cmd/torpor-guest"},
	} {
		cmd := exec.CommandContext(ctx, line[0], line[1:]...)
		cmd.Dir = work
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
		if _, err := output(cmd); err != nil {
			return err
		}
	}
	return os.Rename(filepath.Join(work, "programs"), c.releaseDir())
}
