package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/plugin"
)

var formats = []string{"table", "json"}

// output prints results to stdout, and questions and progress to stderr.
type output struct {
	stdout, stderr io.Writer
	format         string

	mu sync.Mutex
	// spinner is nil unless it is on the screen.
	spinner *progressbar.ProgressBar
}

func (o *output) begin(cmd *cobra.Command) error {
	o.stdout, o.stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
	if !slices.Contains(formats, o.format) {
		return fmt.Errorf("--output is %q, and not %s", o.format, strings.Join(formats, " or "))
	}
	return nil
}

// oneLine keeps text from the cluster from controlling the terminal or a table.
func oneLine(text string) string {
	return printers.EscapeTerminal(strings.Join(strings.Fields(text), " "))
}

func (o *output) progress(text string) {
	width, _, err := term.GetSize(int(os.Stderr.Fd()))
	if err != nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.spinner == nil {
		o.spinner = progressbar.NewOptions(-1, progressbar.OptionSetWriter(o.stderr), progressbar.OptionSpinnerType(9), progressbar.OptionClearOnFinish())
	}
	const forSpinnerAndTime = 16
	o.spinner.Describe(fmt.Sprintf("%.*s", max(cmp.Or(width, 80)-forSpinnerAndTime, 0), oneLine(text)))
}

func (o *output) endProgress() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.spinner != nil {
		_ = o.spinner.Finish() // A spinner that cannot be drawn is no reason to stop.
		o.spinner = nil
	}
}

// show prints value as JSON or the rows as a table, as --output says.
func show[T any](o *output, value T, rows [][]string) error {
	o.endProgress()
	if o.format == "json" {
		encoder := json.NewEncoder(o.stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	}
	table := printers.GetNewTabWriter(o.stdout)
	for _, row := range rows {
		for n := range row {
			row[n] = oneLine(row[n])
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return table.Flush()
}

// showVMs also prints those for which a command has succeeded, if it has failed for others.
func (o *output) showVMs(all []plugin.VM, err error) error {
	if len(all) == 0 {
		return err
	}
	return errors.Join(show(o, all, vmRows(all, false)), err)
}

func (o *output) showVM(v plugin.VM, err error) error {
	if err != nil {
		return err
	}
	return show(o, v, vmRows([]plugin.VM{v}, false))
}

// confirm says what will go, and fails unless the user agrees.
func (o *output) confirm(ctx context.Context, lines []string, agreed bool) error {
	fmt.Fprintln(o.stderr, "This discards, for good:")
	for _, line := range lines {
		fmt.Fprintln(o.stderr, "  "+oneLine(line))
	}
	if agreed {
		return nil
	}
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return errors.New("nothing is discarded; add --yes")
	}
	fmt.Fprint(o.stderr, "Go on? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		answer, _ := bufio.NewReader(os.Stdin).ReadString('\n') // The end of the input counts as no.
		answers <- strings.ToLower(strings.TrimSpace(answer))
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-ctx.Done():
	}
	return errors.New("nothing is discarded")
}

func ago(t time.Time) string {
	if t.IsZero() {
		return "never"
	}
	return duration.HumanDuration(time.Since(t)) + " ago"
}

func copiesText(v plugin.VM) string {
	places := slices.Clone(v.Copies)
	if v.InRegistry {
		places = append(places, "registry")
	}
	return cmp.Or(strings.Join(places, ","), "-")
}

func vmRows(all []plugin.VM, withNamespace bool) [][]string {
	rows := [][]string{{"NAMESPACE", "POD", "VM", "STATE", "NODE", "SIZE", "COPIES", "PUSHED"}}
	for _, v := range all {
		rows = append(rows, []string{v.Namespace, cmp.Or(v.Pod, "-"), v.Name, v.State, cmp.Or(v.Node, "-"), cmp.Or(v.Size, "-"), copiesText(v), ago(v.PushedAt)})
	}
	if !withNamespace {
		for n := range rows {
			rows[n] = rows[n][1:]
		}
	}
	return rows
}

func checkpointRows(all []plugin.Checkpoint) [][]string {
	rows := [][]string{{"NAME", "KIND", "TAKEN", "SIZE", "MESSAGE"}}
	for _, c := range all {
		rows = append(rows, []string{c.Name, c.Kind, ago(c.Time), units.Bytes(c.Bytes), c.Message})
	}
	return rows
}

func descriptionRows(d plugin.Description) [][]string {
	rows := slices.DeleteFunc([][]string{
		{"VM:", d.Name}, {"Namespace:", d.Namespace}, {"Pod:", d.Pod}, {"Last pod:", d.LastPod}, {"State:", d.State}, {"Why:", d.Message},
		{"Node:", d.Node}, {"Address:", d.Address}, {"Size:", d.Size}, {"Copies:", copiesText(d.VM)}, {"Pushed:", ago(d.PushedAt)},
		{"Checkpoint every:", d.CheckpointEvery},
	}, func(row []string) bool { return row[1] == "" })
	for _, c := range d.Checkpoints {
		rows = append(rows, []string{"Checkpoint:", fmt.Sprintf("%s (%s), %s", c.Name, c.Kind, cmp.Or(c.Message, "taken "+ago(c.Time)))})
	}
	return rows
}

func removalLines(r plugin.Removal) (lines []string) {
	if v := r.State; v != nil {
		lines = append(lines, fmt.Sprintf("the memory and disk of the VM %s, whose last pod was %s (copies: %s)", v.Name, v.LastPod, copiesText(*v)))
	}
	for _, c := range r.Checkpoints {
		lines = append(lines, fmt.Sprintf("the checkpoint %s (%s, taken %s)", c.Object, c.Kind, ago(c.Time)))
	}
	return lines
}
