package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/snapshot"
)

// snapshots is one run of a snapshot command.
type snapshots struct {
	settings
	output
	local, force, all, dryRun bool
	toDir                     string
	// records is the cluster, once a survey has read its Leases. Until then recordsErr says why not.
	records    machine.Cluster
	recordsErr error
}

func snapshotCommand() *cobra.Command {
	s := &snapshots{settings: settings{stateDir: defaultStateDir}}
	cmd := &cobra.Command{
		Use:   "snapshot",
		Short: "List, check and remove hibernated VMs, on this node and in the registry, and publish templates",
		Long: "List, check and remove hibernated VMs, on this node and in the registry, and publish templates.\n\n" +
			"Give these commands the node's settings. They are safe while the node runs. With a kubeconfig they\n" +
			"also know of VMs on other nodes. Only publish needs the node to run.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	flags := cmd.PersistentFlags()
	s.declare(cmd)
	flags.BoolVar(&s.bars, "progress", term.IsTerminal(int(os.Stderr.Fd())), "draw progress bars; on by default on a terminal")
	apply := declare(flags, slices.Concat(s.storeTable(), s.clusterTable()))

	add := func(use, short string, args cobra.PositionalArgs, run func(context.Context, []string) error) *cobra.Command {
		sub := &cobra.Command{Use: use, Short: short, Args: args, PreRunE: apply, RunE: func(cmd *cobra.Command, names []string) error {
			if err := s.begin(cmd); err != nil {
				return err
			}
			return run(cmd.Context(), names)
		}}
		cmd.AddCommand(sub)
		return sub
	}
	add("ls [VM...]", "List snapshots", cobra.ArbitraryArgs, s.list).Aliases = []string{"list"}
	add("inspect VM", "Show what a snapshot holds, and where it is", counted(1, 1), s.inspect)
	add("verify [VM...]", "Read every byte of each copy, and have the node replace a damaged one from the other", cobra.ArbitraryArgs, s.verify).
		Flags().BoolVar(&s.local, "local", false, "only the node's copy")
	rm := add("rm VM...", "Discard a VM's saved state: on every node, in the registry and in the cluster's record", counted(1, math.MaxInt), s.remove).Flags()
	rm.BoolVar(&s.local, "local", false, "only the node's copy")
	rm.BoolVar(&s.force, "force", false, "even if that gives up the VM's state for good")
	gc := add("gc", "Drop spare copies from the node, the oldest first, until it is within its budget", counted(0, 0), s.collect).Flags()
	gc.BoolVar(&s.all, "all", false, "drop every spare copy")
	gc.BoolVar(&s.dryRun, "dry-run", false, "only say what would be dropped")
	publish := add("publish NAMESPACE/POD [TEMPLATE[:TAG]]", "Make a template of a pod's VM as it is now, or of the VM with the given name, which pods of every namespace can clone", counted(1, 2), s.publish).Flags()
	publish.StringVar(&s.toDir, "to-dir", "", "write it to this new directory, for clone-from-dir, instead of the registry")
	publish.BoolVar(&s.force, "force", false, "even if the tag holds a deleted VM's last snapshot")
	add("keys", "Show the ID of each key in the key file", counted(0, 0), s.keys)
	return cmd
}

// clusterTable lists the settings that say where the Leases are.
func (s *snapshots) clusterTable() []setting {
	return slices.DeleteFunc(s.table(), func(one setting) bool { return one.flag != "kubeconfig" && one.flag != "lease-namespace" })
}

func counted(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}

func (s *snapshots) keys(context.Context, []string) error {
	if s.registry.KeyFile == "" {
		return errors.New("no key file is set; see --snapshot-key-file")
	}
	ids, err := snapshot.KeyIDs(s.registry.KeyFile)
	if err != nil {
		return err
	}
	rows := [][]string{{"POSITION", "KEY"}}
	for n := range ids {
		ids[n] = cmp.Or(ids[n], "none")
		rows = append(rows, []string{strconv.Itoa(n + 1), ids[n]})
	}
	return show(s.output, ids, rows)
}

// listings also returns an error if a copy could not be looked at.
func (s *snapshots) listings(found []holding) (listed []listing, err error) {
	listed = []listing{}
	for _, h := range found {
		l := s.listing(h)
		listed = append(listed, l)
		for _, c := range l.copies() {
			if c.State == unknown && err == nil {
				err = errors.New(c.Problem)
			}
		}
	}
	return listed, err
}

func (s *snapshots) list(ctx context.Context, names []string) error {
	found, err := s.survey(ctx, names, s.warn)
	if err != nil {
		return err
	}
	listed, err := s.listings(found)
	rows := [][]string{listingHeader}
	for _, l := range listed {
		rows = append(rows, l.row())
	}
	return errors.Join(show(s.output, listed, rows), err)
}

func (s *snapshots) inspect(ctx context.Context, names []string) error {
	found, err := s.survey(ctx, names, s.warn)
	if err != nil {
		return err
	}
	listed, err := s.listings(found)
	for _, c := range listed[0].copies() {
		c.Machine, c.Files = c.snapshot.Machine, c.snapshot.Files
	}
	return errors.Join(show(s.output, listed[0], listed[0].details()), err)
}
