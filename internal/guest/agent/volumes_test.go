package agent

import (
	"os"
	"path/filepath"
	"testing"
)

func TestASubPathStaysInItsVolume(t *testing.T) {
	volume := t.TempDir()
	if err := os.Mkdir(filepath.Join(volume, "data"), 0o700); err != nil {
		t.Fatal(err)
	}
	for link, target := range map[string]string{"inside": "data", "data/back": "../data", "absolute": "/etc", "above": "..", "dangling": "../missing"} {
		if err := os.Symlink(target, filepath.Join(volume, link)); err != nil {
			t.Fatal(err)
		}
	}
	for subPath, want := range map[string]string{"": ".", "data": "data", "inside/new": "data/new", "data/back": "data", "new/deeper": "new/deeper"} {
		if got, err := joinSubPath(volume, subPath); err != nil || got != filepath.Join(volume, want) {
			t.Errorf("%q leads to %q, %v, want %q in the volume", subPath, got, err, want)
		}
	}
	for _, subPath := range []string{"absolute", "absolute/passwd", "above", "above/new", "dangling"} {
		if got, err := joinSubPath(volume, subPath); err == nil {
			t.Errorf("%q is accepted as %q", subPath, got)
		}
	}
}
