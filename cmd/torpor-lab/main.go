// Command torpor-lab runs a disposable local cluster with Torpor nodes, for the
// demo, the tests and trying things out.
package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/lab/nested"
)

// These hidden subcommands are the parts of up and demo that run inside the lab.
const (
	startCommand = "start"
	playCommand  = "play"
)

func main() {
	if nested.IsInit() {
		nested.Init()
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.
	root := &cobra.Command{
		Use:   "torpor-lab",
		Short: "Run a disposable cluster with Torpor nodes, in namespaces of its own",
		Long: `Run a disposable Kubernetes cluster with a registry and Torpor nodes.

The lab has its own network, with no route out, so kubectl reaches it only
through "torpor-lab run". Set ` + lab.DirVariable + ` to have several labs at once.`,
		Example: `  torpor-lab up
  torpor-lab run -- kubectl get nodes
  torpor-lab down`,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(outsideCommands()...)
	root.AddCommand(insideCommands()...)
	root.AddCommand(withKVMCommand())
	err := root.ExecuteContext(ctx)
	// An unwrapped ExitError comes from a subcommand inside the lab, which has printed its own error.
	if _, reported := err.(*exec.ExitError); reported { //nolint:errorlint // A wrapped one has not been printed.
		os.Exit(sandbox.ExitCode(err))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "torpor-lab:", err)
		os.Exit(1)
	}
}
