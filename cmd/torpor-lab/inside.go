package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/lab/demo"
)

// inside returns a command that enters the lab before it calls do. A command without a description is hidden.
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

// insideCommands returns the commands that act on a lab that is up.
func insideCommands() []*cobra.Command {
	run := inside("run -- CMD...", "Run a command where it reaches the cluster and every guest", cobra.MinimumNArgs(1),
		func(_ context.Context, in *lab.Inside, args []string) error { return in.Run(args) })
	run.Flags().SetInterspersed(false)
	var programs string
	node := inside("node stop|kill|start NAME [-- FLAG...]", "End a node's daemon with SIGTERM or SIGKILL, or start it again with extra flags", cobra.MinimumNArgs(2),
		func(ctx context.Context, in *lab.Inside, args []string) error {
			verb, name, flags := args[0], args[1], args[2:]
			switch {
			case verb == "start":
				return in.StartNode(ctx, name, programs, flags)
			case verb == "stop" && len(flags) == 0:
				return in.StopNode(ctx, name, syscall.SIGTERM)
			case verb == "kill" && len(flags) == 0:
				return in.StopNode(ctx, name, syscall.SIGKILL)
			}
			return errors.New("usage: torpor-lab node stop|kill NAME, or torpor-lab node start NAME [-- FLAG...]")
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
		inside(playCommand, "", cobra.NoArgs, func(ctx context.Context, in *lab.Inside, _ []string) error { return demo.Run(ctx, in, os.Stdout) }),
	}
}
