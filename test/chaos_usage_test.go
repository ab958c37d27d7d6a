package test

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/testenv"
)

// usage counts what the lab holds, by kind.
type usage map[string]int

// spareGoroutines allows for those of a request that happens to be under way.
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
func (r *rig) settledUsage() usage {
	testenv.Eventually(r, func() error {
		return same("VMs", len(testenv.Value(filepath.Glob(filepath.Join(r.dir.StateDir("node-*"), "vms", "*")))(r)), 0)
	})
	return r.usage()
}

func (r *rig) usage() usage {
	u := usage{}
	for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/comm"))(r) {
		if name, err := os.ReadFile(path); err == nil {
			u["processes named "+strings.TrimSpace(string(name))]++
		}
	}
	u["Leases"] = len(testenv.Value(r.client.CoordinationV1().Leases("torpor-vms").List(r.ctx, metav1.ListOptions{}))(r).Items)
	for n := range *chaosGuests {
		if testenv.Value(r.manifest(http.MethodHead, fmt.Sprint("vk-default-keeper-", n), "hibernate"))(r) {
			u["tags"]++
		}
	}
	for _, node := range nodes {
		dir := r.dir.StateDir(node)
		_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error { u[path]++; return nil })
		u[node+"'s addresses"] = strings.Count(string(testenv.Value(os.ReadFile(filepath.Join(dir, "leases.json")))(r)), `"mac"`)
		proc := fmt.Sprint("/proc/", r.pid(filepath.Dir(dir)))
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
		u[node+"'s goroutines"] = int(r.metricOf(node, "go_goroutines")) - 2*len(pooled)
	}
	return u
}
