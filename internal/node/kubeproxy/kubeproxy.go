// Package kubeproxy starts Kubernetes' own kube-proxy for a node, and finds out whether the host has one.
package kubeproxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/identity"
	"github.com/torpor/torpor/internal/node/statedir"
)

const dialTimeout = time.Second

// Exec replaces this process with kube-proxy, under the node's name and credentials. Extra flags come last, and so win.
func Exec(s *config.Settings, extra []string) error {
	program, err := exec.LookPath("kube-proxy")
	if err != nil {
		return fmt.Errorf("%w; install the kube-proxy of your cluster's Kubernetes release", err)
	}
	if err := s.TakeNameFromKubeconfig(); err != nil {
		return err
	}
	name, named, err := statedir.NodeName(s.StateDir, s.Node.Name)
	if err != nil {
		return err
	}
	if !named {
		return errors.New("the node has no name yet; start it first, or set --node-name (VK_NODE_NAME)")
	}
	args := []string{
		"kube-proxy", "--hostname-override=" + name, "--proxy-mode=nftables",
		// A guest's own address then reaches a Service's pods, whose policies look at it.
		"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + s.Bridge,
	}
	switch files := filepath.SplitList(s.Kubeconfig); {
	case s.Identity() != nil:
		path, err := passKubeconfig(s.Identity())
		if err != nil {
			return err
		}
		args = append(args, "--kubeconfig="+path)
	case len(files) == 0:
		args = append(args, "--kubeconfig="+filepath.Join(os.Getenv("HOME"), ".kube", "config"))
	case len(files) == 1:
		args = append(args, "--kubeconfig="+files[0])
	default:
		return errors.New("--kubeconfig (KUBECONFIG): kube-proxy reads only one file")
	}
	return syscall.Exec(program, append(args, extra...), os.Environ())
}

// passKubeconfig returns the path of a kubeconfig with the node's certificate. The file is in memory, and survives an exec.
func passKubeconfig(own *identity.Identity) (string, error) {
	text, err := own.Kubeconfig()
	if err != nil {
		return "", err
	}
	fd, err := unix.MemfdCreate("kubeconfig", 0)
	if err == nil {
		_, err = unix.Write(fd, text)
	}
	return fmt.Sprint("/proc/self/fd/", fd), err
}

// HasRules reports whether the host has kube-proxy's rules, in nftables or in iptables on top of that.
func HasRules() bool {
	chains, _ := new(nftables.Conn).ListChainsOfTableFamily(nftables.TableFamilyIPv4) // Rules that cannot be read count as absent.
	return slices.ContainsFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name == "kube-proxy" || c.Name == "KUBE-SERVICES" })
}

// Try connects to a Service's TCP port from the host.
func Try(ctx context.Context, service netip.AddrPort) error {
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", service.String())
	if err != nil {
		return err
	}
	return conn.Close()
}

// Proxies reports whether the host translates Services' addresses, by kube-proxy or in some other way.
func Proxies(ctx context.Context, service netip.AddrPort) bool {
	return HasRules() || Try(ctx, service) == nil
}

// BesideKubelet reports whether a kubelet runs on the host, by itself or within k3s.
func BesideKubelet() bool {
	names, _ := filepath.Glob("/proc/[0-9]*/comm") // The pattern is valid.
	return slices.ContainsFunc(names, func(path string) bool {
		name, _ := os.ReadFile(path) // The process may have ended.
		return string(name) == "kubelet\n" || strings.HasPrefix(string(name), "k3s")
	})
}
