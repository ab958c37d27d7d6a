package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/lifecycle"
)

// The verdicts. Only the last keeps a node from working.
const (
	fine, doubtful, broken = "ok", "warning", "failed"
	// askTimeout bounds a check of the cluster or the registry.
	askTimeout = 30 * time.Second
)

// finding is the result of one check. Its JSON is a promise.
type finding struct {
	Check   string `json:"check"`
	Verdict string `json:"verdict"`
	Detail  string `json:"detail"`
	Fix     string `json:"fix,omitempty"`
}

// doctor is one run of that command.
type doctor struct {
	settings
	output
	// scratch is on the file system that the state directory is or will be on.
	scratch  string
	findings []finding
}

func doctorCommand() *cobra.Command {
	d := &doctor{settings: settings{stateDir: defaultStateDir}}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host can be a node, and say how to fix what stands in the way",
		Long: "Check that this host can be a node, and say how to fix what stands in the way.\n\n" +
			"It takes the node's settings, is safe beside a running node, and exits with 1 if a check has failed.\n" +
			"It runs a test guest, and pushes, pulls, overwrites and deletes a snapshot under the name torpor-doctor.",
		Args: cobra.NoArgs,
	}
	d.declare(cmd)
	apply := d.declareAll(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := d.begin(cmd); err != nil {
			return err
		}
		if err := apply(cmd, nil); err != nil {
			d.fail("settings", err, "correct that in the environment file")
		} else {
			d.examine(cmd.Context())
		}
		return d.conclude()
	}
	return cmd
}

func (d *doctor) examine(ctx context.Context) {
	if unknown := unknownVariables(); len(unknown) > 0 {
		d.doubt("settings", errors.New("no setting has the variable "+strings.Join(unknown, ", ")), "correct or remove it; `torpor node --help` lists them")
	} else {
		d.pass("settings", "the node is %s", d.node.Name)
	}
	d.checkKernel()
	if d.checkDisk(ctx); d.scratch != "" {
		defer os.RemoveAll(d.scratch)
		d.checkGuests(ctx)
	}
	d.checkNetwork()
	d.checkPorts(ctx)
	d.checkCluster(ctx)
	if d.scratch != "" {
		d.checkRegistry(ctx)
	}
}

// add shows a finding at once, since the next may take a while.
func (d *doctor) add(f finding) {
	f.Detail = lifecycle.Clean(f.Detail)
	if d.findings = append(d.findings, f); d.format == "json" {
		return
	}
	if fmt.Fprintf(d.results, "%-8s %-17s %s\n", f.Verdict, f.Check, f.Detail); f.Fix != "" {
		fmt.Fprintf(d.results, "%-26s Fix: %s\n", "", f.Fix)
	}
}

func (d *doctor) pass(check, format string, args ...any) {
	d.add(finding{Check: check, Verdict: fine, Detail: fmt.Sprintf(format, args...)})
}

func (d *doctor) doubt(check string, err error, fix string) {
	d.add(finding{check, doubtful, err.Error(), fix})
}
func (d *doctor) fail(check string, err error, fix string) {
	d.add(finding{check, broken, err.Error(), fix})
}

func (d *doctor) conclude() (err error) {
	var failures []string
	for _, f := range d.findings {
		if f.Verdict == broken {
			failures = append(failures, f.Check)
		}
	}
	if len(failures) > 0 {
		err = errors.New("these checks have failed: " + strings.Join(failures, ", "))
	}
	return errors.Join(show(d.output, d.findings, nil), err)
}

// nearest returns the directory, or else the closest above it that exists.
func nearest(dir string) string {
	for _, err := os.Stat(dir); errors.Is(err, os.ErrNotExist); _, err = os.Stat(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}
