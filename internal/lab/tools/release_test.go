package tools

import (
	"os/exec"
	"strings"
	"testing"
)

func TestARepositoryWithoutTheReleaseGetsANoticeAndNoPrograms(t *testing.T) {
	cache, repository := Cache(t.TempDir()), t.TempDir()
	if _, err := output(exec.CommandContext(t.Context(), "git", "init", repository)); err != nil {
		t.Fatal(err)
	}
	var notice strings.Builder
	if err := cache.InstallOldestRelease(t.Context(), repository, &notice); err != nil {
		t.Fatal(err)
	}
	if _, err := cache.OldestRelease(); err == nil || !strings.Contains(notice.String(), "git fetch --unshallow") {
		t.Errorf("the release counts as installed, or the notice does not say how to get it: %s", &notice)
	}
}
