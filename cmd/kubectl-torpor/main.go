// Command kubectl-torpor is the kubectl plugin for VMs. It only parses arguments and prints results, and leaves the
// work to internal/plugin.
package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/printers"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // A kubeconfig may name OIDC, as with kubectl itself.
	"k8s.io/klog/v2"

	"github.com/torpor/torpor/internal/plugin"
	"github.com/torpor/torpor/provider/api"
)

// version is set by the linker when a package is built.
var version string

// cli holds the flags of one run.
type cli struct {
	output
	config  *genericclioptions.ConfigFlags
	timeout time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the program at once.
	// The client library would narrate each reconnection.
	klog.SetLogger(logr.Discard())
	root := newRoot()
	// kubectl completes a plugin's arguments by running a program of this name.
	if strings.HasPrefix(filepath.Base(os.Args[0]), "kubectl_complete-") {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}
	if err := root.ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "error:", printers.EscapeTerminal(err.Error()))
		os.Exit(1)
	}
}

func newRoot() *cobra.Command {
	c := &cli{config: genericclioptions.NewConfigFlags(true)}
	root := &cobra.Command{
		Use:   "kubectl-torpor",
		Short: "Hibernate, checkpoint, roll back, fork and move the VMs of Torpor nodes",
		Long: "Hibernate, checkpoint, roll back, fork and move the VMs of Torpor nodes.\n\n" +
			"Each command waits until it is done. It needs only your own rights in the namespace.",
		Annotations:       map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl torpor"},
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		SilenceUsage:      true,
		SilenceErrors:     true,
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = cmp.Or(version, info.Main.Version)
	}
	flags := root.PersistentFlags()
	c.config.AddFlags(flags)
	// These would crowd out each command's own flags. `kubectl options` lists them.
	flags.VisitAll(func(f *pflag.Flag) { f.Hidden = f.Name != "namespace" && f.Name != "context" && f.Name != "kubeconfig" })
	flags.DurationVar(&c.timeout, "timeout", 15*time.Minute, "how long to wait; 0 for no limit")
	flags.StringVarP(&c.format, "output", "o", formats[0], "the output format: "+strings.Join(formats, " or "))
	_ = root.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp)) // The flag exists, so this cannot fail.
	root.AddCommand(
		c.list(), c.describe(), c.hibernate(), c.wake(), c.checkpoint(), c.history(), c.rollback(), c.fork(), c.move(), c.reboot(), c.remove(),
	)
	return root
}

func (c *cli) connect() (client *plugin.Client, err error) {
	config, err := c.config.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	// A selector may match all VMs of a node.
	config.QPS, config.Burst = 100, 1000
	client = &plugin.Client{Progress: c.progress}
	client.Namespace, _, err = c.config.ToRawKubeConfigLoader().Namespace()
	if err == nil {
		client.Kubernetes, err = kubernetes.NewForConfig(config)
	}
	if err == nil {
		client.API, err = api.NewClient(config)
	}
	return client, err
}

// action is the work of one command.
type action func(ctx context.Context, client *plugin.Client, args []string) error

// command completes the arguments by the words of use: POD, VM and CHECKPOINT. Words in brackets may be left out, and one with dots repeated.
func (c *cli) command(use, short, example string, run action) *cobra.Command {
	words := strings.Fields(use)[1:]
	least, most := len(words)-strings.Count(use, "["), len(words)
	if strings.Contains(use, "...") {
		most = math.MaxInt
	}
	return &cobra.Command{
		Use: use, Short: short, Example: "  " + strings.ReplaceAll(example, "\n", "\n  "),
		ValidArgsFunction: func(cmd *cobra.Command, given []string, _ string) ([]string, cobra.ShellCompDirective) {
			if len(given) >= most {
				return nil, cobra.ShellCompDirectiveNoFileComp
			}
			return c.complete(cmd.Context(), strings.Trim(words[min(len(given), len(words)-1)], "[.]"), given), cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) < least || len(args) > most {
				return fmt.Errorf("usage: %s", cmd.UseLine())
			}
			if err := c.begin(cmd); err != nil {
				return err
			}
			defer c.endProgress()
			client, err := c.connect()
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeoutCause(cmd.Context(), cmp.Or(c.timeout, math.MaxInt64), fmt.Errorf("it is not done after the --timeout of %s", c.timeout))
			defer cancel()
			return run(ctx, client, args)
		},
	}
}

// complete offers nothing if the cluster does not answer.
func (c *cli) complete(ctx context.Context, word string, given []string) (names []string) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	switch client, err := c.connect(); {
	case err != nil:
	case word == "CHECKPOINT" && len(given) > 0:
		all, _ := client.History(ctx, given[0])
		for _, one := range all {
			names = append(names, one.Name)
		}
	case word == "POD", word == "VM":
		all, _ := client.List(ctx, "")
		for _, v := range all {
			if v.Pod != "" || word == "VM" {
				names = append(names, cmp.Or(v.Pod, v.Name))
			}
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return slices.Contains(given, name) })
}
