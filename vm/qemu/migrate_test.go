package qemu

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm/vmproc"
)

// serveMonitor plays QEMU's monitor for one connection. It leaves the answer to "migrate" to the given
// function, and like QEMU, it keeps the stream open unless that function closes it.
func serveMonitor(listener *net.UnixListener, migrate func(stream *os.File) (answer string)) error {
	conn, err := listener.AcceptUnix()
	if err != nil {
		return err
	}
	defer conn.Close()
	fmt.Fprintln(conn, `{"QMP": {}}`)
	var stream *os.File
	text, rights := make([]byte, 4096), make([]byte, unix.CmsgSpace(4))
	for {
		n, rightsSize, _, _, err := conn.ReadMsgUnix(text, rights)
		if n == 0 || err != nil {
			return nil // The driver has hung up.
		}
		var asked command
		if err := json.Unmarshal(text[:n], &asked); err != nil {
			return err
		}
		answer := `"return": {"status": "completed"}`
		switch asked.Execute {
		case "getfd":
			messages, _ := unix.ParseSocketControlMessage(rights[:rightsSize])
			descriptors, _ := unix.ParseUnixRights(&messages[0])
			stream = os.NewFile(uintptr(descriptors[0]), "stream")
			defer stream.Close()
		case "migrate":
			answer = migrate(stream)
		}
		fmt.Fprintf(conn, `{"id": %q, %s}`, asked.ID, answer)
	}
}

// saveScripted saves a guest whose monitor is played by serveMonitor, and returns the path of its state file.
func saveScripted(t *testing.T, migrate func(stream *os.File) (answer string)) (string, error) {
	dir := t.TempDir()
	listener := testenv.Value(unixsock.Listen(filepath.Join(dir, qmpSocket)))(t)
	defer listener.Close()
	served := make(chan error, 1)
	go func() { served <- serveMonitor(listener, migrate) }()

	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	_, err := (&instance{&vmproc.Process{Dir: dir}}).Save(ctx, dir)
	if ctx.Err() != nil {
		t.Fatalf("the save hangs: %v", err)
	}
	testenv.Must(t, <-served)
	return filepath.Join(dir, stateFile), err
}

// On a busy host, QEMU's migration thread sometimes runs before its monitor has answered.
func TestASaveEndsIfQEMUSendsTheStreamBeforeItAnswers(t *testing.T) {
	moreThanASocketHolds := bytes.Repeat([]byte("state"), 1<<20)
	path, err := saveScripted(t, func(stream *os.File) string {
		_, _ = stream.Write(moreThanASocketHolds) // A failure shows in the file.
		_ = stream.Close()
		return `"return": {}`
	})
	testenv.Must(t, err)
	if saved := testenv.Value(os.ReadFile(path))(t); !bytes.Equal(saved, moreThanASocketHolds) {
		t.Errorf("the state file has %d bytes, and the stream had %d", len(saved), len(moreThanASocketHolds))
	}
}

func TestARefusedSaveDoesNotWaitForAStream(t *testing.T) {
	_, err := saveScripted(t, func(*os.File) string { return `"error": {"desc": "a device blocks migration"}` })
	if err == nil || !strings.HasSuffix(err.Error(), "a device blocks migration") {
		t.Errorf("the error is %v", err)
	}
}
