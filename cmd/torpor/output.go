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

// output is where a command's results go. Warnings and bars stay out of them.
type output struct {
	results, aside io.Writer
	format         string
	bars           bool
}

func (o *output) declare(cmd *cobra.Command) {
	cmd.PersistentFlags().StringVarP(&o.format, "output", "o", formats[0], strings.Join(formats, " or "))
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp)) // The flag is there.
}

func (o *output) begin(cmd *cobra.Command) (err error) {
	o.results, o.aside = cmd.OutOrStdout(), cmd.ErrOrStderr()
	if o.format, err = config.OneOf(formats...)(o.format); err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	return nil
}

func (o output) warn(err error) { fmt.Fprintln(o.aside, "warning:", lifecycle.Clean(err.Error())) }

// show prints value as JSON, or else the rows, in which a registry's text stays text.
func show[T any](o output, value T, rows [][]string) error {
	if o.format == "json" {
		encoder := json.NewEncoder(o.results)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	}
	table := tabwriter.NewWriter(o.results, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for n, cell := range row {
			cells[n] = lifecycle.Clean(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// bar returns what moves a progress bar, and what removes it.
func (o output) bar(label string) (move func(done, total int64), end func()) {
	var bar *progressbar.ProgressBar
	move = func(done, total int64) {
		if bar == nil && o.bars && total > 0 {
			bar = progressbar.NewOptions64(total, progressbar.OptionSetWriter(o.aside), progressbar.OptionSetDescription(label),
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
