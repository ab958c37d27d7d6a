package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/node/config"
)

var formats = []string{"table", "json"}

// output prints a command's results to stdout, and its warnings and progress bars to stderr.
type output struct {
	stdout, stderr io.Writer
	format         string
	bars           bool
}

// declare adds the flag --output to a command and its subcommands.
func (o *output) declare(cmd *cobra.Command) {
	cmd.PersistentFlags().StringVarP(&o.format, "output", "o", formats[0], "the output format: "+strings.Join(formats, " or "))
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp)) // The flag exists, so this cannot fail.
}

// begin checks the flag --output. Call it before printing anything.
func (o *output) begin(cmd *cobra.Command) (err error) {
	o.stdout, o.stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
	o.format, err = config.OneOf(formats...)(o.format)
	if err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	return nil
}

func (o output) warn(err error) { fmt.Fprintln(o.stderr, "warning:", lifecycle.Clean(err.Error())) }

// show prints value as JSON or the rows as a table, as --output says. It removes control characters from the
// cells.
func show[T any](o output, value T, rows [][]string) error {
	if o.format == "json" {
		encoder := json.NewEncoder(o.stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	}
	table := tabwriter.NewWriter(o.stdout, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for n, cell := range row {
			cells[n] = lifecycle.Clean(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// bar returns a function that moves a progress bar and one that removes it.
func (o output) bar(label string) (move func(done, total int64), end func()) {
	var bar *progressbar.ProgressBar
	move = func(done, total int64) {
		if bar == nil && o.bars && total > 0 {
			bar = progressbar.NewOptions64(total, progressbar.OptionSetWriter(o.stderr), progressbar.OptionSetDescription(label),
				progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionSetWidth(20),
				progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish())
		}
		if bar != nil {
			_ = bar.Set64(done) // A bar that cannot be drawn is no reason to stop.
		}
	}
	return move, func() {
		if bar != nil {
			_ = bar.Finish()
		}
	}
}
