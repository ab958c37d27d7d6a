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
		Use:   "torpor",
		Short: "Run Kubernetes pods as VMs that hibernate and wake",
		Long: "Run Kubernetes pods as VMs that hibernate and wake.\n\n" +
			"These commands run and inspect a node. To hibernate a pod, and to wake it, use kubectl:\n\n" +
			"  kubectl annotate pod POD vm.cocoonstack.io/hibernate=true\n" +
			"  kubectl annotate pod POD vm.cocoonstack.io/hibernate-",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = cmp.Or(version, info.Main.Version)
	}
	root.AddCommand(nodeCommand(), doctorCommand(), vmCommand(), snapshotCommand(), saveGuestsCommand(), kubeProxyCommand(), kubeconfigCommand())
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "torpor:", printable(err))
		os.Exit(1)
	}
}

// refuseUnknownSubcommand is the argument check of a command that only groups others.
func refuseUnknownSubcommand(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("unknown command %q; `%s --help` lists the commands", args[0], cmd.CommandPath())
	}
	return nil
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
