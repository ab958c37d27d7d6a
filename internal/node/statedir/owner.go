// Package statedir guards the files that a node keeps for itself in its state directory.
//
// A directory that has VMs never passes to another node name or cluster. A damaged file whose content the node
// can find out again is set aside and rebuilt, and a file from a newer release is refused.
package statedir

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/torpor/torpor/internal/base/durable"
)

const (
	ownerFile    = "node.json"
	ownerVersion = 1
)

var nameWords = regexp.MustCompile(`[a-z0-9]+`)

// Owner records which node and cluster a state directory belongs to. A directory without VMs may change its owner.
type Owner struct {
	Version int `json:"version"`
	// Host is a random ID. It tells this directory from another host's that uses the same node name.
	Host string `json:"host"`
	Node string `json:"node"`
	// Cluster is the UID of the cluster's kube-system namespace.
	Cluster string `json:"cluster,omitempty"`

	// claimant is the name of the node that has opened dir.
	dir, claimant string
}

// ReadOwner returns the owner of the state directory dir, for a node with the given name. It fails if the
// directory has another node's VMs. Without a name, the node keeps the one that it has had, or gets a new one.
func ReadOwner(dir, nodeName string) (*Owner, error) {
	path := filepath.Join(dir, ownerFile)
	o, err := durable.Read[Owner](path, ownerVersion)
	if errors.Is(err, os.ErrNotExist) || IsDamage(err) {
		o = Owner{Version: ownerVersion, Host: rand.Text()}
	} else if err != nil {
		return nil, err
	}
	o.dir, o.claimant = dir, cmp.Or(nodeName, o.Node)
	if o.claimant == "" {
		o.claimant, err = o.newName()
		if err != nil {
			return nil, err
		}
	}
	if o.Node != "" && o.Node != o.claimant && o.hasVMs() {
		return nil, fmt.Errorf("--node-name (VK_NODE_NAME): %s has the VMs of the node %q; use that name, or remove %s if the change is intended", dir, o.Node, path)
	}
	return &o, nil
}

// newName returns a name that no other host has, whatever its hostname, and that is not that of the host's kubelet.
func (o *Owner) newName() (string, error) {
	if o.hasVMs() {
		return "", fmt.Errorf("--node-name (VK_NODE_NAME): %s has VMs, and %s does not say whose; set the name that the node has had", o.dir, o.path())
	}
	hostname, _ := os.Hostname() // The name is unique without it.
	hostname, _, _ = strings.Cut(strings.ToLower(hostname), ".")
	words := nameWords.FindAllString(fmt.Sprintf("torpor %.48s %.5s", hostname, strings.ToLower(o.Host)), -1)
	return strings.Join(words, "-"), nil
}

// Claimant returns the name of the node that has opened the directory.
func (o *Owner) Claimant() string { return o.claimant }

// NodeName returns the name that a node has with the given setting. It is not settled if the node has yet to choose it.
func NodeName(dir, setting string) (name string, settled bool, err error) {
	o, err := ReadOwner(dir, setting)
	if err != nil {
		return "", false, err
	}
	return o.claimant, setting != "" || o.Node != "", nil
}

// VMs returns the directory that has a subdirectory for each VM.
func VMs(dir string) string { return filepath.Join(dir, "vms") }

func (o *Owner) path() string { return filepath.Join(o.dir, ownerFile) }

// hasVMs also reports true if the directory cannot be read.
func (o *Owner) hasVMs() bool {
	entries, err := os.ReadDir(VMs(o.dir))
	return len(entries) > 0 || err != nil && !errors.Is(err, os.ErrNotExist)
}

// CheckCluster fails if the directory has VMs that belong to a cluster other than the one with the given UID.
func (o *Owner) CheckCluster(uid string) error {
	if o.Cluster != "" && o.Cluster != uid && o.hasVMs() {
		return fmt.Errorf("--kubeconfig (KUBECONFIG): %s has VMs of another cluster; use that cluster's kubeconfig, or remove %s if the change is intended", o.dir, o.path())
	}
	return nil
}

// Claim records this node and the given cluster as the directory's owner, unless CheckCluster fails.
func (o *Owner) Claim(uid string) error {
	if err := o.CheckCluster(uid); err != nil {
		return err
	}
	if o.Cluster == uid && o.Node == o.claimant {
		return nil
	}
	o.Cluster, o.Node = uid, o.claimant
	return durable.Write(o.path(), o)
}
