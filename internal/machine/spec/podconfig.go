package spec

import (
	"context"
	"crypto/sha256"
	"encoding/json"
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

// PodConfig is the commands, environments and volumes of a guest's containers, before the images' defaults are added.
type PodConfig struct {
	guest.PodConfig
	// Problems says what is missing for each container that has no workload, by name.
	Problems map[string]string
	// Changed yields when a later call may return another config.
	Changed <-chan struct{}
}

// WithMainRoot names the image of the main container's root, and then adds the digest. If root is empty, that root is
// the disk, and the defaults of the disk's image are added. The guest has those of any other image itself.
func (c PodConfig) WithMainRoot(root string, disk image.Config) guest.PodConfig {
	c.Image = root
	if c.Workload != nil && root == "" {
		c.Workload = new(c.Workload.WithImage(disk.ForGuest("")))
	}
	sum := sha256.New()
	_ = json.NewEncoder(sum).Encode(c.PodConfig) // Plain values always encode.
	c.Stamp.Digest = fmt.Sprintf("%.16x", sum.Sum(nil))
	return c.PodConfig
}

// CanBegin reports whether a pod of several containers has one that can start first.
// What that one does may bring about what the rest still lack.
func (c PodConfig) CanBegin() bool {
	if len(c.Others) > 0 && c.Others[0].Role.Initializes() {
		return c.Others[0].Workload != nil
	}
	return slices.ContainsFunc(c.Others, func(other guest.Container) bool { return other.Role == guest.Ordinary }) &&
		slices.ContainsFunc(c.InOrder(), func(one guest.Container) bool { return one.Role == guest.Ordinary && one.Workload != nil })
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
