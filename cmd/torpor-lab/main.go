// Command torpor-lab runs a disposable local cluster with Torpor nodes, for the
// demo, the tests and trying things out.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/lab/demo"
	"github.com/torpor/torpor/internal/lab/nested"
)

// The halves of up and demo that run inside the lab.
const (
	startCommand = "start"
	tellCommand  = "tell"
)

func main() {
	if nested.IsInit() {
		nested.Init()
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.
	root := &cobra.Command{
		Use:               "torpor-lab",
		Short:             "Run a disposable cluster with Torpor nodes, in namespaces of its own",
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(lifeCommands()...)
	root.AddCommand(insideCommands()...)
	root.AddCommand(withKVMCommand())
	err := root.ExecuteContext(ctx)
	if _, passedOn := err.(*exec.ExitError); passedOn { //nolint:errorlint // Only a bare one has been reported already.
		os.Exit(sandbox.ExitCode(err))
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "torpor-lab:", err)
		os.Exit(1)
	}
}

// inside makes a command that enters the lab first.
func inside(use, short string, check cobra.PositionalArgs, do func(context.Context, *lab.Inside, []string) error) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Hidden: short == "", RunE: func(cmd *cobra.Command, args []string) error {
		if check(cmd, args) != nil {
			return fmt.Errorf("usage: torpor-lab %s", use)
		}
		l, err := lab.Open()
		if err != nil {
			return err
		}
		if !l.Exists() {
			return lab.ErrDown
		}
		if err := gainPrivilege(cmd.Context()); err != nil {
			return err
		}
		in, err := l.Enter()
		if err != nil {
			return err
		}
		return do(cmd.Context(), in, args)
	}}
}

func insideCommands() []*cobra.Command {
	run := inside("run -- CMD...", "Run a command where it reaches the cluster and every guest", cobra.MinimumNArgs(1),
		func(_ context.Context, in *lab.Inside, args []string) error { return in.Run(args) })
	run.Flags().SetInterspersed(false)
	var programs string
	node := inside("node stop|kill|start NAME [-- FLAG...]", "End a node's daemon with SIGTERM or SIGKILL, or start it again with further flags", cobra.MinimumNArgs(2),
		func(ctx context.Context, in *lab.Inside, args []string) error {
			if args[0] == "start" {
				return in.StartNode(ctx, args[1], programs, args[2:])
			}
			if signal, ok := map[string]syscall.Signal{"stop": syscall.SIGTERM, "kill": syscall.SIGKILL}[args[0]]; ok && len(args) == 2 {
				return in.StopNode(ctx, args[1], signal)
			}
			return errors.New("want stop NAME, kill NAME or start NAME")
		})
	node.Flags().StringVar(&programs, "programs", "", "for start: the directory of another torpor and torpor-guest, such as an older release")
	return []*cobra.Command{
		run,
		inside("fault dhcp|registry|apiserver on|off [NODE...]", "Cut the guests off from DHCP, or the nodes from the registry or the API server", cobra.MinimumNArgs(2),
			func(ctx context.Context, in *lab.Inside, args []string) error {
				if args[1] != "on" && args[1] != "off" {
					return fmt.Errorf("a fault is on or off, not %q", args[1])
				}
				return in.Fault(ctx, args[0], args[1] == "on", args[2:]...)
			}),
		node,
		inside("kill-vm NAMESPACE/POD", "Kill a pod's hypervisor", cobra.ExactArgs(1),
			func(ctx context.Context, in *lab.Inside, args []string) error { return in.KillVM(ctx, args[0]) }),
		inside(startCommand, "", cobra.NoArgs, func(ctx context.Context, in *lab.Inside, _ []string) error { return in.Start(ctx, os.Stdout) }),
		inside(tellCommand, "", cobra.NoArgs, func(ctx context.Context, in *lab.Inside, _ []string) error { return demo.Tell(ctx, in, os.Stdout) }),
	}
}
