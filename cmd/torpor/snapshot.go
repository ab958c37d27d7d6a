package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/snapshots"
	"github.com/torpor/torpor/snapshot"
)

// snapshotCLI holds the flags of one run of a snapshot command.
type snapshotCLI struct {
	output
	store                     snapshots.Store
	local, force, all, dryRun bool
	toDir                     string
	export                    snapshots.ExportOptions
	publication               machine.Publication
}

func snapshotCommand() *cobra.Command {
	s := &snapshotCLI{store: snapshots.Store{Settings: config.New()}}
	cmd := &cobra.Command{
		Use:   "snapshot",
		Short: "List, check, export and remove hibernated VMs, on this node and in the registry, and publish templates",
		Long: "List, check, export and remove hibernated VMs, on this node and in the registry, and publish templates.\n\n" +
			"Run these commands with the node's settings. They are safe while the node runs. With a kubeconfig they\n" +
			"also cover VMs on other nodes. Only publish needs the node to be running.",
		Args: refuseUnknownSubcommand,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	flags := cmd.PersistentFlags()
	s.declare(cmd)
	flags.BoolVar(&s.bars, "progress", term.IsTerminal(int(os.Stderr.Fd())), "draw progress bars; on by default on a terminal")
	apply := s.store.DeclareSnapshots(flags)

	add := func(use, short string, args cobra.PositionalArgs, run func(context.Context, []string) error) *cobra.Command {
		sub := &cobra.Command{Use: use, Short: short, Args: args, RunE: func(cmd *cobra.Command, names []string) error {
			if err := cmp.Or(apply(), s.begin(cmd)); err != nil {
				return err
			}
			s.store.Warn, s.store.Progress = s.warn, s.bar
			return run(cmd.Context(), names)
		}}
		cmd.AddCommand(sub)
		return sub
	}
	add("ls [VM...]", "List snapshots", cobra.ArbitraryArgs, s.list).Aliases = []string{"list"}
	add("inspect VM", "Show what a snapshot holds, and where it is", argCount(1, 1), s.inspect)
	add("verify [VM...]", "Read every byte of each copy, and have the node replace a damaged one from the other", cobra.ArbitraryArgs, s.verify).
		Flags().BoolVar(&s.local, "local", false, "verify only this node's copy")
	rm := add("rm VM...", "Discard a VM's saved state: on every node, in the registry and in its ownership Lease", argCount(1, math.MaxInt), s.remove).Flags()
	rm.BoolVar(&s.local, "local", false, "remove only this node's copy")
	rm.BoolVar(&s.force, "force", false, "remove even the last copy, which loses the VM's state permanently")
	gc := add("gc", "Drop local copies that the registry also has, the oldest first, until the node is within --snapshot-budget", argCount(0, 0), s.collect).Flags()
	gc.BoolVar(&s.all, "all", false, "drop every spare copy")
	gc.BoolVar(&s.dryRun, "dry-run", false, "show what would be dropped, and drop nothing")
	publish := add("publish NAMESPACE/POD [TEMPLATE[:TAG]]", "Publish a VM's current state as a template that pods can clone; a VM name may replace the pod", argCount(1, 2), s.publish).Flags()
	publish.StringVar(&s.toDir, "to-dir", "", "write the template to this new directory, for clone-from-dir, instead of the registry")
	publish.StringSliceVar(&s.publication.Namespaces, "namespaces", nil, "the only namespaces that may clone the template; all if unset")
	publish.BoolVar(&s.publication.WithSecrets, "with-secrets", false, "publish even a VM that was given a Secret or a token, which every clone can then read")
	publish.BoolVar(&s.force, "force", false, "replace the tag even if it holds a deleted VM's last snapshot")
	export := add("export VM FILE", "Write the disk of a saved VM, a volume or a checkpoint to a file; this needs no cluster", argCount(2, 2), s.exportDisk).Flags()
	export.StringVar(&s.export.Format, "format", "", "raw or qcow2; qcow2 if unset and FILE ends in .qcow2, and otherwise raw")
	export.StringVar(&s.export.Tag, "tag", "", "a tag in the registry, such as checkpoint-UID; the VM's saved state if unset")
	add("keys", "Show the ID of each key that the node has", argCount(0, 0), s.keys)
	return cmd
}

// argCount checks the number of arguments, and shows the usage if it is wrong.
func argCount(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}

func (s *snapshotCLI) keys(ctx context.Context, _ []string) error {
	text, err := s.store.Keys(ctx)
	if err != nil {
		return err
	}
	ids, err := snapshot.KeyIDs(text)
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

func (s *snapshotCLI) exportDisk(ctx context.Context, args []string) (err error) {
	format := "raw"
	if strings.EqualFold(filepath.Ext(args[1]), ".qcow2") {
		format = "qcow2"
	}
	if s.export.Format, err = config.OneOf(snapshots.ExportFormats...)(cmp.Or(s.export.Format, format)); err != nil {
		return fmt.Errorf("--format: %w", err)
	}
	result, err := s.store.Export(ctx, args[0], args[1], s.export)
	if err != nil {
		return err
	}
	return show(s.output, result, [][]string{{"FILE", "FORMAT", "SAVED", "FROM"}, {result.File, result.Format, timeText(result.Saved), result.From}})
}

func (s *snapshotCLI) list(ctx context.Context, names []string) error {
	listings, err := s.store.List(ctx, names)
	if listings == nil {
		return err
	}
	rows := [][]string{listingHeader}
	for _, l := range listings {
		rows = append(rows, listingRow(l))
	}
	return errors.Join(show(s.output, listings, rows), err)
}

func (s *snapshotCLI) inspect(ctx context.Context, names []string) error {
	listings, err := s.store.List(ctx, names)
	if listings == nil {
		return err
	}
	for _, c := range listings[0].Copies() {
		c.Machine, c.Files = c.Snapshot.Machine, c.Snapshot.Files
	}
	return errors.Join(show(s.output, listings[0], listingDetails(listings[0])), err)
}

func (s *snapshotCLI) verify(ctx context.Context, names []string) error {
	if s.local {
		s.store.Remote = nil
	}
	outcomes, err := s.store.Verify(ctx, names)
	if err != nil {
		return err
	}
	return s.showOutcomes(outcomes)
}

func (s *snapshotCLI) remove(ctx context.Context, names []string) error {
	outcomes, err := s.store.Remove(ctx, names, snapshots.RemoveOptions{Local: s.local, Force: s.force})
	if err != nil {
		return err
	}
	return s.showOutcomes(outcomes)
}

func (s *snapshotCLI) collect(ctx context.Context, _ []string) error {
	result, err := s.store.Collect(ctx, snapshots.CollectOptions{All: s.all, DryRun: s.dryRun})
	if err != nil {
		return err
	}
	err = s.showOutcomes(result.Outcomes)
	summary := "Freed %s; saved VMs take %s.\n"
	if s.dryRun {
		summary = "This would free %s, and leave %s of saved VMs.\n"
	}
	fmt.Fprintf(s.stderr, summary, units.Bytes(result.FreedBytes), units.Bytes(result.RemainingBytes))
	return err
}

func (s *snapshotCLI) publish(ctx context.Context, args []string) (err error) {
	if (len(args) == 2) == (s.toDir != "") {
		return errors.New("give either the template's name or --to-dir")
	}
	// An empty list would publish to everyone, as when a script's variable is not set.
	if s.publication.Namespaces != nil && len(s.publication.Namespaces) == 0 {
		return errors.New("--namespaces is empty; name some, or leave it out")
	}
	for _, name := range s.publication.Namespaces {
		if _, err := config.Namespace(name); err != nil {
			return fmt.Errorf("--namespaces: %.80q: %w", name, err)
		}
	}
	var result snapshots.Published
	var rows [][]string
	if s.toDir != "" {
		result, err = s.store.PublishToDir(ctx, args[0], s.toDir, s.publication)
		rows = [][]string{{"TEMPLATE"}, {result.Template}}
	} else {
		result, err = s.store.Publish(ctx, args[0], args[1], s.publication, s.force)
		rows = [][]string{{"TEMPLATE", "SIZE", "DIGEST"}, {result.Template, units.Bytes(result.Bytes), result.Digest}}
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(s.stderr, "Pods of %s can now read all that was in this VM's memory and on its disk.\n", cmp.Or(strings.Join(s.publication.Namespaces, ", "), "every namespace"))
	return show(s.output, result, rows)
}
