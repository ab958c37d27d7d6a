package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// leaveKey is Ctrl-], which disconnects from the console.
const leaveKey = 0x1d

func (v *vmCLI) console(cmd *cobra.Command, names []string) error {
	conn, err := v.client().Console(cmd.Context(), names[0])
	if err != nil {
		return err
	}
	defer conn.Close()
	keys := cmd.InOrStdin()
	if file, ok := keys.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		fmt.Fprintln(v.stderr, "Ctrl-] leaves the console. Only a guest that boots a full OS has a login prompt.")
		before, err := term.MakeRaw(int(file.Fd()))
		if err != nil {
			return err
		}
		defer func() { _ = term.Restore(int(file.Fd()), before) }()
		keys = untilLeaveKey{keys}
	}
	go func() {
		_, _ = io.Copy(conn, keys)
		_ = conn.CloseWrite() // The node answers this by disconnecting.
	}()
	defer context.AfterFunc(cmd.Context(), func() { _ = conn.Close() })()
	_, err = io.Copy(v.stdout, conn)
	if cmd.Context().Err() != nil {
		return nil
	}
	return err
}

// untilLeaveKey is a reader that ends at the first leaveKey.
type untilLeaveKey struct{ io.Reader }

func (u untilLeaveKey) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if at := bytes.IndexByte(p[:n], leaveKey); at >= 0 {
		return at, io.EOF
	}
	return n, err
}
