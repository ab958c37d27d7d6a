package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/durable"
)

const (
	homeFile    = "node.json"
	homeVersion = 1
)

// home says whose a state directory is. One that has no VMs may change hands.
type home struct {
	Version int `json:"version"`
	// Host is random, and tells this directory from another under the same name.
	Host string `json:"host"`
	Node string `json:"node"`
	// Cluster is the UID of its namespace kube-system.
	Cluster string `json:"cluster,omitempty"`

	path, machines, name string
}

// openHome fails if the directory has the VMs of another node.
func (s *settings) openHome() (*home, error) {
	path := filepath.Join(s.stateDir, homeFile)
	h, err := durable.Read[home](path, homeVersion)
	if errors.Is(err, os.ErrNotExist) || isDamage(err) {
		h, err = home{Version: homeVersion, Host: rand.Text()}, nil
	}
	if h.path, h.machines, h.name = path, s.machines(), s.node.Name; err == nil && h.Node != "" && h.Node != h.name && h.hasVMs() {
		err = fmt.Errorf("--node-name (VK_NODE_NAME): %s has the VMs of the node %q; use that name, or remove %s if this is meant", s.stateDir, h.Node, path)
	}
	return &h, err
}

func (h *home) hasVMs() bool {
	entries, err := os.ReadDir(h.machines)
	return len(entries) > 0 || err != nil && !errors.Is(err, os.ErrNotExist)
}

// checkCluster fails if the directory has VMs of another.
func (h *home) checkCluster(uid string) error {
	if h.Cluster != "" && h.Cluster != uid && h.hasVMs() {
		return fmt.Errorf("--kubeconfig (KUBECONFIG): %s has VMs of another cluster; point the node there, or remove %s if this is meant", filepath.Dir(h.path), h.path)
	}
	return nil
}

// admitCluster makes the directory this one's, if it may be.
func (h *home) admitCluster(uid string) error {
	if err := h.checkCluster(uid); err != nil || h.Cluster == uid && h.Node == h.name {
		return err
	}
	h.Cluster, h.Node = uid, h.name
	return durable.Write(h.path, h)
}
