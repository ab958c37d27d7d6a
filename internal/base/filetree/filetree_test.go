package filetree

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// list describes every file below root.
func list(t *testing.T, root string) string {
	var lines strings.Builder
	err := filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			text, _ := os.ReadFile(path)
			content = string(text)
		}
		fmt.Fprintf(&lines, "%q %s %d %q\n", strings.TrimPrefix(path, root), info.Mode(), info.Sys().(*syscall.Stat_t).Nlink, content)
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return lines.String()
}

func TestATreeSurvivesItsArchiveAndACutArchiveFails(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	in := func(name string) string { return filepath.Join(from, name) }
	odd := "dir/" + strings.Repeat("é\n", 60)
	var archive bytes.Buffer
	err := errors.Join(
		os.Mkdir(in("dir"), 0o750), os.WriteFile(in(odd), bytes.Repeat([]byte("x"), 5000), 0o600), os.Chmod(in(odd), 0o711|os.ModeSetuid),
		os.Link(in(odd), in("twin")), os.Symlink("/etc/passwd", in("link")), syscall.Mkfifo(in("fifo"), 0o640),
		Pack(&archive, from), Unpack(bytes.NewReader(archive.Bytes()), to))
	if err != nil {
		t.Fatal(err)
	}
	if got, want := list(t, to), list(t, from); got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
	if size := Size(in("dir")); size < 2*blockSize {
		t.Errorf("5000 bytes take %d", size)
	}
	if err := Unpack(bytes.NewReader(archive.Bytes()[:4000]), t.TempDir()); err == nil {
		t.Error("half an archive was unpacked without an error")
	}
}
