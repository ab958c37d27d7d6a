package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// usage counts the lab's processes, files, descriptors and other resources, by kind.
type usage map[string]int

// spareGoroutines allows for the goroutines of a request that happens to be in progress.
const spareGoroutines = 10

func (u usage) within(baseline usage) (err error) {
	for what, count := range u {
		if strings.HasSuffix(what, "goroutines") {
			count -= spareGoroutines
		}
		if count > baseline[what] {
			err = errors.Join(err, fmt.Errorf("%s: %d, and at first %d", what, u[what], baseline[what]))
		}
	}
	return err
}

// settledUsage waits for the nodes to have no VM.
func settledUsage(r *rig.Rig) usage {
	testenv.Eventually(r, func() error {
		return rig.Same("VMs", len(testenv.Value(filepath.Glob(filepath.Join(r.Lab.StateDir("node-*"), "vms", "*")))(r)), 0)
	})
	return measureUsage(r)
}

func measureUsage(r *rig.Rig) usage {
	u := usage{}
	for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/comm"))(r) {
		if name, err := os.ReadFile(path); err == nil {
			u["processes named "+strings.TrimSpace(string(name))]++
		}
	}
	u["Leases"] = len(testenv.Value(r.Client.CoordinationV1().Leases("torpor-vms").List(r.Ctx, metav1.ListOptions{}))(r).Items)
	for n := range *chaosGuests {
		for _, tag := range []string{"hibernate", "waking"} {
			if r.HasTag(fmt.Sprint("keeper-", n), tag) {
				u["tags"]++
			}
		}
	}
	for _, node := range rig.Nodes {
		dir := r.Lab.StateDir(node)
		_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
			u[path]++
			return nil
		})
		u[node+"'s addresses"] = strings.Count(string(testenv.Value(os.ReadFile(filepath.Join(dir, "leases.json")))(r)), `"mac"`)
		proc := fmt.Sprint("/proc/", r.PID(filepath.Dir(dir)))
		u[node+"'s links"] = strings.Count(string(testenv.Value(os.ReadFile(proc+"/net/dev"))(r)), ":")

		// Idle connections to the registry are a bounded pool, with two goroutines each.
		var pooled []string
		for line := range strings.Lines(string(testenv.Value(os.ReadFile(proc + "/net/tcp"))(r))) {
			if fields := strings.Fields(line); strings.HasSuffix(fields[2], fmt.Sprintf(":%X", 5000)) && fields[9] != "0" {
				pooled = append(pooled, "socket:["+fields[9]+"]")
			}
		}
		for _, path := range testenv.Value(filepath.Glob(proc + "/fd/*"))(r) {
			if target, err := os.Readlink(path); err == nil && !slices.Contains(pooled, target) {
				kind, _, _ := strings.Cut(target, ":[")
				u[node+"'s descriptors of "+kind]++
			}
		}
		u[node+"'s goroutines"] = int(r.MetricOf(node, "go_goroutines")) - 2*len(pooled)
	}
	return u
}
