package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/host/sandbox"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/lab/tools"
)

// outsideCommands returns the commands that create and remove a lab, and so run outside it.
func outsideCommands() []*cobra.Command {
	outside := func(use, short string, do func(context.Context, lab.Lab) error) *cobra.Command {
		return &cobra.Command{Use: use, Short: short, Hidden: short == "", Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
			l, err := lab.Open()
			if err != nil {
				return err
			}
			return do(cmd.Context(), l)
		}}
	}
	var nodes int
	upCommand := outside("up", "Install what is missing, start the lab, and wait for its nodes", func(ctx context.Context, l lab.Lab) error {
		if err := prepare(ctx); err != nil {
			return err
		}
		if err := up(ctx, l, nodes); err != nil {
			return err
		}
		fmt.Printf("The lab is up; its logs are in %s. Try: torpor-lab run -- kubectl get nodes\n", l)
		return nil
	})
	upCommand.Flags().IntVar(&nodes, "nodes", 1, fmt.Sprintf("how many nodes to start, from 1 to %d", lab.MaxNodes))
	return []*cobra.Command{
		upCommand,
		outside("down", "End the lab and remove its files", func(ctx context.Context, l lab.Lab) error {
			if !l.Exists() {
				return nil
			}
			if err := gainPrivilege(ctx); err != nil {
				return err
			}
			return l.Down(ctx)
		}),
		outside("demo", "Show a VM boot, hibernate, wake, sleep and recover from a late lease, in a lab of its own", runDemo),
		outside("install", "Install what the lab and the tests need", func(ctx context.Context, _ lab.Lab) error { return install(ctx) }),
		installWorkloadCommand(),
		outside(lab.InitCommand, "", func(context.Context, lab.Lab) error { return lab.Init() }),
	}
}

// install installs every tool. If the tests will need sudo, it also asks for the password, because they cannot.
func install(ctx context.Context) error {
	cache, err := lab.Install(ctx, os.Stdout)
	if err == nil {
		err = errors.Join(cache.InstallDebian(ctx, os.Stdout), cache.InstallPrometheus(ctx, os.Stdout),
			cache.InstallClients(ctx, os.Stdout), cache.InstallOldestRelease(ctx, ".", os.Stdout))
	}
	if err != nil {
		return err
	}
	line, err := sudoIfNeeded(ctx)
	if line == nil {
		return err
	}
	ask := exec.CommandContext(ctx, line[0], "true")
	ask.Stdin, ask.Stdout, ask.Stderr = os.Stdin, os.Stdout, os.Stderr
	return ask.Run()
}

func installWorkloadCommand() *cobra.Command {
	return &cobra.Command{
		Use:       "install-workload " + strings.Join(tools.Workloads(), "|"),
		Short:     "Make a Debian system that a long test runs as a pod",
		ValidArgs: tools.Workloads(),
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			cache, err := lab.Install(cmd.Context(), os.Stdout)
			if err != nil {
				return err
			}
			return cache.InstallWorkload(cmd.Context(), args[0], os.Stdout)
		},
	}
}

// prepare installs missing tools before it uses sudo, so that root does not own the cache.
func prepare(ctx context.Context) error {
	if _, err := lab.Install(ctx, os.Stdout); err != nil {
		return err
	}
	return gainPrivilege(ctx)
}

// sudoIfNeeded returns the command line that runs this program under sudo, or nil if a sandbox can be created without it.
func sudoIfNeeded(ctx context.Context) ([]string, error) {
	reason := sandbox.Check(ctx)
	if reason == nil || os.Geteuid() == 0 {
		return nil, reason
	}
	line, err := sandbox.Sudo()
	if err != nil {
		return nil, fmt.Errorf("%w, and %w", reason, err)
	}
	fmt.Fprintf(os.Stderr, "Using sudo, because without it: %v\n", reason)
	return line, nil
}

// gainPrivilege starts this program again as root, if user namespaces do not suffice.
func gainPrivilege(ctx context.Context) error {
	line, err := sudoIfNeeded(ctx)
	if line == nil {
		return err
	}
	return syscall.Exec(line[0], line, os.Environ())
}

// up creates and starts a lab. If that fails, it removes whatever it has created.
func up(ctx context.Context, l lab.Lab, nodes int) error {
	if err := l.Create(ctx, nodes, os.Stdout); err != nil {
		return err
	}
	err := runInside(ctx, l, startCommand)
	if err != nil {
		return cmp.Or(l.Down(context.WithoutCancel(ctx)), err)
	}
	return nil
}

func runDemo(ctx context.Context, l lab.Lab) error {
	if err := prepare(ctx); err != nil {
		return err
	}
	l += "-demo"
	if err := errors.Join(os.Setenv(lab.DirVariable, string(l)), l.Down(ctx)); err != nil {
		return err
	}
	if err := up(ctx, l, 1); err != nil {
		return err
	}
	err := runInside(ctx, l, playCommand)
	fmt.Println("\nRemoving the lab.")
	return cmp.Or(l.Down(context.WithoutCancel(ctx)), err)
}

// runInside runs a subcommand of this program inside the lab, and waits for it.
func runInside(ctx context.Context, l lab.Lab, command string) error {
	line, err := l.CommandLine(command)
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}
