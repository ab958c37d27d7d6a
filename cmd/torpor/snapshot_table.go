package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/node/snapshots"
)

func timeText(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

func copySummary(c *snapshots.Copy) string {
	if c == nil {
		return "-"
	}
	if c.Bytes == 0 {
		return c.State
	}
	return fmt.Sprintf("%s (%s)", units.Bytes(c.Bytes), c.State)
}

func keyText(c *snapshots.Copy) string {
	if c == nil || c.Digest == "" && c.Key == "" {
		return "-"
	}
	return cmp.Or(c.Key, "none")
}

var listingHeader = []string{"NAME", "POD", "SAVED", "ON THE NODE", "IN THE REGISTRY", "KEY", "NODE"}

func podText(l snapshots.Listing) string {
	if !l.Unclaimed.IsZero() {
		return fmt.Sprintf("%s (unclaimed since %s)", l.Pod, timeText(l.Unclaimed))
	}
	return cmp.Or(l.Pod, "-")
}

func listingRow(l snapshots.Listing) []string {
	var saved time.Time
	for _, c := range l.Copies() {
		saved = cmp.Or(saved, c.Created)
	}
	return []string{l.Name, podText(l), timeText(saved), copySummary(l.Node), copySummary(l.Registry), keyText(l.Registry), cmp.Or(l.NodeName, "-")}
}

// listingDetails returns the rows of inspect. If both copies hold the same snapshot, it is described once.
func listingDetails(l snapshots.Listing) [][]string {
	rows := [][]string{{"Name:", l.Name}, {"Pod:", podText(l)}, {"Node:", cmp.Or(l.NodeName, "-")}}
	add := func(label, format string, args ...any) {
		rows = append(rows, []string{label, fmt.Sprintf(format, args...)})
	}
	described := ""
	for _, c := range l.Copies() {
		if c.ID != "" && c.ID != described {
			described = c.ID
			add("Snapshot:", "%s, saved %s", c.ID, timeText(c.Created))
			for _, fact := range machine.Describe(c.Snapshot) {
				add("  "+fact.Label+":", "%s", fact.Text)
			}
			for _, file := range c.Snapshot.Files {
				add("  File:", "%s, %s", file.Name, units.Bytes(file.Size))
			}
		}
		if c == l.Node {
			add("On the node:", "%s in %s", copySummary(c), c.Location)
		} else {
			add("In the registry:", "%s as %s", copySummary(c), c.Location)
		}
		if c.Digest != "" {
			add("  Digest:", "%s", c.Digest)
			add("  Content:", "format %d, %d layers, %s of pages that are not zero", c.Format, c.Layers, units.Bytes(c.DataBytes))
			add("  Key:", "%s", keyText(c))
		}
		if c.Problem != "" {
			add("  Problem:", "%s", c.Problem)
		}
	}
	return rows
}

// showOutcomes prints what became of each copy, and returns an error if the operation failed on any.
func (o output) showOutcomes(outcomes []snapshots.Outcome) error {
	rows := [][]string{{"NAME", "COPY", "SIZE", "RESULT", "DETAIL"}}
	failures := 0
	for _, one := range outcomes {
		rows = append(rows, []string{one.Name, one.Copy, units.Bytes(one.Bytes), one.Result, one.Detail})
		if one.Result == snapshots.Failed {
			failures++
		}
	}
	err := show(o, append([]snapshots.Outcome{}, outcomes...), rows) // A nil slice would print as null in JSON.
	if failures > 0 {
		err = errors.Join(err, fmt.Errorf("%d of %d failed", failures, len(outcomes)))
	}
	return err
}
