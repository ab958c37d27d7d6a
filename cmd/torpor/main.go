// Command torpor is the node agent that runs Kubernetes pods as VMs.
package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/lifecycle"
)

// version is a package's, which its build sets.
var version string

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.
	root := &cobra.Command{
		Use:           "torpor",
		Short:         "Run Kubernetes pods as VMs that hibernate and wake",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = cmp.Or(version, info.Main.Version)
	}
	root.AddCommand(nodeCommand(), doctorCommand(), vmCommand(), snapshotCommand(), saveGuestsCommand(), kubeconfigCommand())
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "torpor:", printable(err))
		os.Exit(1)
	}
}

// printable keeps an error's lines, and nothing else that a registry's text could do to a terminal.
func printable(err error) string {
	lines := strings.Split(err.Error(), "\n")
	for n, line := range lines {
		lines[n] = lifecycle.Clean(line)
	}
	return strings.Join(lines, "\n")
}
