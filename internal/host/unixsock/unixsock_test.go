package unixsock

import (
	"os"
	"path/filepath"
	"testing"
)

func TestALinkToASocketIsNotFollowed(t *testing.T) {
	socket, link := filepath.Join(t.TempDir(), "theirs"), filepath.Join(t.TempDir(), "mine")
	listener, err := Listen(socket)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if err := os.Symlink(socket, link); err != nil {
		t.Fatal(err)
	}
	for path, connects := range map[string]bool{socket: true, link: false} {
		if conn, err := Dial(t.Context(), path); (err == nil) != connects || connects && conn.Close() != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
}
