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

// leaveKey is Ctrl-].
const leaveKey = 0x1d

func (v *vmCLI) console(cmd *cobra.Command, names []string) error {
	conn, err := v.client().Console(cmd.Context(), names[0])
	if err != nil {
		return err
	}
	defer conn.Close()
	keys := cmd.InOrStdin()
	if file, is := keys.(*os.File); is && term.IsTerminal(int(file.Fd())) {
		fmt.Fprintln(v.aside, "Ctrl-] leaves the console. Only a whole system offers a login there.")
		before, err := term.MakeRaw(int(file.Fd()))
		if err != nil {
			return err
		}
		defer func() { _ = term.Restore(int(file.Fd()), before) }()
		keys = untilLeaveKey{keys}
	}
	go func() {
		_, _ = io.Copy(conn, keys)
		_ = conn.CloseWrite() // The node then hangs up.
	}()
	defer context.AfterFunc(cmd.Context(), func() { _ = conn.Close() })()
	if _, err = io.Copy(v.results, conn); cmd.Context().Err() == nil {
		return err
	}
	return nil
}

type untilLeaveKey struct{ io.Reader }

func (u untilLeaveKey) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if at := bytes.IndexByte(p[:n], leaveKey); at >= 0 {
		return at, io.EOF
	}
	return n, err
}
