package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	durations "k8s.io/apimachinery/pkg/util/duration"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/node/admin"
	"github.com/torpor/torpor/internal/node/config"
)

// vmCLI holds the flags of one run of a vm command.
type vmCLI struct {
	output
	settings *config.Settings
	force    bool
}

func vmCommand() *cobra.Command {
	v := &vmCLI{settings: config.New()}
	cmd := &cobra.Command{
		Use:   "vm",
		Short: "Inspect the VMs on this node, attach to their consoles, and remove them",
		Long: "Inspect the VMs on this node, attach to their consoles, and remove them.\n\n" +
			"These commands ask the running daemon, need root, and work while the API server is down.\n" +
			"Name a VM by its pod, as NAMESPACE/POD, or by its own name or ID.",
		Args: refuseUnknownSubcommand,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	v.declare(cmd)
	apply := v.settings.DeclareStateDir(cmd.PersistentFlags())
	add := func(use, short string, least, most int, run func(*cobra.Command, []string) error) *cobra.Command {
		sub := &cobra.Command{Use: use, Short: short, Args: argCount(least, most), RunE: func(cmd *cobra.Command, names []string) error {
			if err := cmp.Or(apply(), v.begin(cmd)); err != nil {
				return err
			}
			return run(cmd, names)
		}}
		sub.ValidArgsFunction = func(cmd *cobra.Command, given []string, prefix string) ([]string, cobra.ShellCompDirective) {
			if len(given) >= most || apply() != nil {
				return nil, cobra.ShellCompDirectiveNoFileComp
			}
			return v.complete(cmd.Context(), given, prefix), cobra.ShellCompDirectiveNoFileComp
		}
		cmd.AddCommand(sub)
		return sub
	}
	add("ls", "List the VMs", 0, 0, v.list).Aliases = []string{"list"}
	add("describe VM", "Show a VM's state, what it is waiting for, and its recent history", 1, 1, v.describe)
	add("console VM", "Attach to a VM's serial console, starting with its recent output; Ctrl-] detaches", 1, 1, v.console)
	add("rm VM...", "Remove a VM from this node, if it has no pod and the registry has its state", 1, math.MaxInt, v.remove).
		Flags().BoolVar(&v.force, "force", false, "remove any VM: discard its state permanently, also in the registry, and end its pod")
	return cmd
}

func (v *vmCLI) client() admin.Client { return admin.Client{StateDir: v.settings.StateDir} }

// complete returns the pods that shell completion offers.
func (v *vmCLI) complete(ctx context.Context, given []string, prefix string) (pods []string) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	all, _ := v.client().List(ctx) // If the node does not answer, there is nothing to offer.
	for _, a := range all {
		if strings.HasPrefix(a.Pod, prefix) && !slices.Contains(given, a.Pod) {
			pods = append(pods, cobra.CompletionWithDesc(a.Pod, a.State))
		}
	}
	return pods
}

func age(since time.Time) string { return durations.HumanDuration(time.Since(since)) }

func (v *vmCLI) list(cmd *cobra.Command, _ []string) error {
	all, err := v.client().List(cmd.Context())
	if err != nil {
		return err
	}
	rows := [][]string{{"POD", "VM", "STATE", "REASON", "FOR", "ADDRESS"}}
	for _, a := range all {
		rows = append(rows, []string{a.Pod, a.Name, a.State, cmp.Or(a.Reason, "-"), age(a.Since), cmp.Or(a.Address, "-")})
	}
	return show(v.output, all, rows)
}

func (v *vmCLI) describe(cmd *cobra.Command, names []string) error {
	a, err := v.client().Describe(cmd.Context(), names[0])
	if err != nil {
		return err
	}
	state := a.State
	if a.Reason != "" && !strings.EqualFold(a.Reason, a.State) {
		state += ", " + a.Reason
	}
	rows := [][]string{{"Pod:", a.Pod}, {"VM:", a.Name}, {"State:", state + ", for " + age(a.Since)}}
	if a.Awaited != "" {
		rows = append(rows, []string{"Why:", a.Awaited})
	}
	rows = append(rows, []string{"Evidence:", ""})
	for _, fact := range a.Evidence {
		rows = append(rows, []string{"- " + fact.Label + ":", fact.Text})
	}
	rows = append(rows, []string{"Timeline:", ""})
	for _, m := range a.Timeline {
		rows = append(rows, []string{"- " + age(m.Time) + " ago", strings.TrimSuffix(m.What+": "+m.Message, ": ")})
	}
	return show(v.output, a, rows)
}

func (v *vmCLI) remove(cmd *cobra.Command, names []string) (problems error) {
	removed := []machine.Account{}
	var rows [][]string
	for _, name := range names {
		a, err := v.client().Remove(cmd.Context(), name, v.force)
		if err != nil {
			problems = errors.Join(problems, fmt.Errorf("%.200s: %w", name, err))
			continue
		}
		removed = append(removed, a)
		rows = append(rows, []string{"removed " + a.Name + ", of the pod " + a.Pod})
	}
	return errors.Join(show(v.output, removed, rows), problems)
}
