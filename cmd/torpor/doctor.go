package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/doctor"
)

func doctorCommand() *cobra.Command {
	settings := config.New()
	var out output
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host can be a node, and say how to fix each problem",
		Long: "Check that this host can be a node, and say how to fix each problem.\n\n" +
			"It takes the same settings as torpor node, is safe beside a running node, and exits with 1 if a check fails.\n" +
			"It runs a test guest, and pushes, pulls, overwrites and deletes a snapshot under the name torpor-doctor.",
		Args: cobra.NoArgs,
	}
	out.declare(cmd)
	apply := settings.DeclareAll(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := out.begin(cmd); err != nil {
			return err
		}
		findings, err := doctor.Run(cmd.Context(), settings, apply(), out.printFinding)
		return errors.Join(show(out, findings, nil), err)
	}
	return cmd
}

// printFinding prints one line of the table. As JSON, the findings are printed together at the end.
func (o output) printFinding(f doctor.Finding) {
	if o.format == "json" {
		return
	}
	fmt.Fprintf(o.stdout, "%-8s %-17s %s\n", f.Verdict, f.Check, f.Detail)
	if f.Fix != "" {
		fmt.Fprintf(o.stdout, "%-26s Fix: %s\n", "", f.Fix)
	}
}
