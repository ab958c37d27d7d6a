package spec

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
)

// SeedPath is where the pod of a full-OS guest mounts the volume that cloud-init is to read.
// cloud-init looks for the same files in this directory.
const SeedPath = "/var/lib/cloud/seed/nocloud"

var shellName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// ConfigSource gets what a pod takes from the cluster: its environment, Secrets, ConfigMaps and tokens.
type ConfigSource interface {
	// Supply returns all that it could get, even with an error that names the rest.
	Supply(ctx context.Context, pod Pod, address netip.Addr) (PodConfig, error)
}

// PodConfig is a guest's command, environment and volumes, before the image's defaults are added.
type PodConfig struct {
	guest.PodConfig
	// Command and Args replace the image's entrypoint and command.
	Command, Args []string
	// Group replaces the group of the image's user.
	Group string
	// Changed yields when a later call may return another config.
	Changed <-chan struct{}
}

// WithImage combines the pod's settings with the image's, as Kubernetes does.
func (c PodConfig) WithImage(from image.Config) guest.PodConfig {
	if c.Workload != nil {
		w := *c.Workload
		switch {
		case len(c.Command) > 0:
			w.Args = slices.Concat(c.Command, c.Args)
		case len(c.Args) > 0:
			w.Args = slices.Concat(from.Entrypoint, c.Args)
		default:
			w.Args = slices.Concat(from.Entrypoint, from.Cmd)
		}
		w.User = cmp.Or(w.User, from.User)
		if c.Group != "" {
			user, _, _ := strings.Cut(w.User, ":")
			w.User = user + ":" + c.Group
		}
		w.Env = slices.Concat(from.Env, w.Env)
		w.Dir = cmp.Or(w.Dir, from.Dir)
		w.StopSignal = cmp.Or(w.StopSignal, from.StopSignal)
		c.Workload = &w
	}
	sum := sha256.New()
	_ = json.NewEncoder(sum).Encode(c.PodConfig) // Plain values always encode.
	c.Stamp.Digest = fmt.Sprintf("%.16x", sum.Sum(nil))
	return c.PodConfig
}

// CheckNonRoot finds a breach of runAsNonRoot that shows without the image's list of users. The agent finds the rest.
func (c PodConfig) CheckNonRoot(from image.Config) error {
	w := c.WithImage(from).Workload
	user, _, _ := strings.Cut(w.User, ":")
	if w.Security.NonRoot && (user == "" || user == "0" || user == "root") {
		return errors.New("the pod has runAsNonRoot, and the command would run as root; set runAsUser")
	}
	return nil
}

// Seed returns the files of a full-OS guest's cloud-init disk: those that the pod mounts at SeedPath,
// and defaults for the rest. The MAC is the instance's id, because it follows a VM through every move.
func (c PodConfig) Seed(mac net.HardwareAddr) map[string][]byte {
	files := map[string][]byte{
		"meta-data": fmt.Appendf(nil, "instance-id: torpor-%x\nlocal-hostname: %q\n", []byte(mac), c.Workload.Hostname),
		"user-data": []byte("#cloud-config\n{}\n"),
	}
	for _, entry := range c.Workload.Env {
		if name, value, _ := strings.Cut(entry, "="); shellName.MatchString(name) {
			files["environment"] = fmt.Appendf(files["environment"], "%s='%s'\n", name, strings.ReplaceAll(value, "'", `'\''`))
		}
	}
	for _, mount := range c.Mounts {
		for _, file := range mount.Files {
			if mount.Path == SeedPath {
				files[file.Path] = file.Content
			}
		}
	}
	return files
}
