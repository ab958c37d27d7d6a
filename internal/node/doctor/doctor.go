// Package doctor checks that a host can be a node, and says how to fix each problem that it finds.
//
// The checks are safe beside a running node. They write only to a scratch directory, a network namespace and a
// registry tag of their own.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/statedir"
)

// Verdict is the outcome of a check.
type Verdict string

// Only Failed keeps a node from working.
const (
	OK      Verdict = "ok"
	Warning Verdict = "warning"
	Failed  Verdict = "failed"
)

// askTimeout bounds one check of the cluster or the registry.
const askTimeout = 30 * time.Second

// Finding is the result of one check. Its JSON form is a stable interface.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Fix     string  `json:"fix,omitempty"`
}

// doctor holds the state of one Run.
type doctor struct {
	*config.Settings
	onFinding func(Finding)
	// scratch is a temporary directory on the state directory's file system. It is empty if none could be made.
	scratch  string
	findings []Finding
}

// Run performs all checks, and calls onFinding after each, because the next may take a while. If the settings
// could not be parsed, pass that error as settingsErr. The returned error names the checks that have failed.
func Run(ctx context.Context, settings *config.Settings, settingsErr error, onFinding func(Finding)) ([]Finding, error) {
	d := &doctor{Settings: settings, onFinding: onFinding}
	if settingsErr != nil {
		d.fail("settings", settingsErr, "correct that in the environment file")
	} else {
		d.examine(ctx)
	}
	var failures []string
	for _, f := range d.findings {
		if f.Verdict == Failed {
			failures = append(failures, f.Check)
		}
	}
	if len(failures) > 0 {
		return d.findings, errors.New("these checks have failed: " + strings.Join(failures, ", "))
	}
	return d.findings, nil
}

func (d *doctor) examine(ctx context.Context) {
	if err := d.TakeNameFromKubeconfig(); err != nil {
		d.fail("node name", err, "correct the one or the other")
	}
	// The check of the state directory reports an error.
	if name, settled, _ := statedir.NodeName(d.StateDir, d.Node.Name); settled {
		d.Node.Name = name
	}
	if unknown := config.UnknownVariables(); len(unknown) > 0 {
		d.warn("settings", errors.New("no setting has the variable "+strings.Join(unknown, ", ")), "correct or remove it; `torpor node --help` lists them")
	} else {
		d.pass("settings", "the node is %s", cmp.Or(d.Node.Name, "named when it first starts"))
	}
	d.checkKernel(ctx)
	d.checkDisk()
	d.checkUnit(ctx)
	if d.scratch != "" {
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

func (d *doctor) add(f Finding) {
	f.Detail = lifecycle.Clean(f.Detail)
	d.findings = append(d.findings, f)
	d.onFinding(f)
}

func (d *doctor) pass(check, format string, args ...any) {
	d.add(Finding{Check: check, Verdict: OK, Detail: fmt.Sprintf(format, args...)})
}

func (d *doctor) warn(check string, err error, fix string) {
	d.add(Finding{check, Warning, err.Error(), fix})
}

func (d *doctor) fail(check string, err error, fix string) {
	d.add(Finding{check, Failed, err.Error(), fix})
}

// nearest returns dir if it exists, or else its closest ancestor that does.
func nearest(dir string) string {
	if _, err := os.Stat(dir); errors.Is(err, os.ErrNotExist) {
		return nearest(filepath.Dir(dir))
	}
	return dir
}
