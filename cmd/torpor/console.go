package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// leaveKey is Ctrl-].
const leaveKey = 0x1d

func (v *vms) console(cmd *cobra.Command, names []string) error {
	body, err := v.call(cmd.Context(), http.MethodPost, "/v1/console", url.Values{"vm": names})
	if err != nil {
		return err
	}
	defer body.Close()
	conn, duplex := body.(interface {
		io.Writer
		CloseWrite() error
	})
	if !duplex {
		return errors.New("the node did not open the console")
	}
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
	defer context.AfterFunc(cmd.Context(), func() { _ = body.Close() })()
	if _, err = io.Copy(v.results, body); cmd.Context().Err() == nil {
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
