// Command torpor is the node agent that runs Kubernetes pods as VMs. It only parses arguments and prints results,
// and leaves the work to internal/node.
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

// version is set by the linker when a package is built.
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

// printable removes control characters from an error but keeps its lines. The text may come from a registry, and
// must not control the terminal.
func printable(err error) string {
	lines := strings.Split(err.Error(), "\n")
	for n, line := range lines {
		lines[n] = lifecycle.Clean(line)
	}
	return strings.Join(lines, "\n")
}
