// Package csi gets block devices from the node plugins of CSI drivers, as a kubelet does.
//
// It stores nothing. A volume's paths follow from its name, and every call may be repeated, so a crash leaves nothing
// that the next call cannot finish or undo.
package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/client-go/kubernetes"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/torpor/torpor/internal/base/wait"
)

const (
	// scanPeriod is how often the node looks for plugins, and announcePeriod how often it checks that the cluster knows of them.
	scanPeriod, announcePeriod = 2 * time.Second, time.Minute
	// registerTimeout bounds the calls that register one plugin.
	registerTimeout = 10 * time.Second
)

// Config is what Plugins needs.
type Config struct {
	Client kubernetes.Interface
	Node   string
	// KubeletDir has the plugins' sockets in plugins_registry. The node publishes volumes below its directory plugins.
	KubeletDir string
	Log        *slog.Logger
}

// Plugins has the node plugins of the host. Any goroutine may use it.
type Plugins struct {
	Config
	mu sync.Mutex
	// sockets has what is known of each registration socket, by its name.
	sockets map[string]socket
}

type socket struct {
	// made tells a socket from its successor.
	made time.Time
	// plugin is zero for one of another kind than CSI, and problem says why the socket has not answered yet.
	plugin  plugin
	problem error
}

type plugin struct {
	driver, endpoint string
	node             *csi.NodeGetInfoResponse
	stages, expands  bool
}

// New returns Plugins that finds none until it is run.
func New(c Config) *Plugins { return &Plugins{Config: c} }

func (p *Plugins) registry() string { return filepath.Join(p.KubeletDir, "plugins_registry") }

// Run follows the plugins of the host until ctx ends.
func (p *Plugins) Run(ctx context.Context) {
	var announced time.Time
	var failed error
	for ; ctx.Err() == nil; wait.For(ctx, scanPeriod) {
		changed, plugins := p.scan(ctx), p.all()
		if !changed && !announced.IsZero() && (len(plugins) == 0 || time.Since(announced) < announcePeriod) {
			continue
		}
		err := p.announce(ctx, plugins)
		if announced = time.Now(); err != nil {
			announced = time.Time{}
		}
		if err != nil && failed == nil && len(plugins) > 0 && ctx.Err() == nil {
			p.Log.Warn("cannot tell the cluster of the host's CSI drivers; retrying", "error", err)
		}
		failed = err
	}
}

// scan registers new sockets, and forgets those that are gone.
func (p *Plugins) scan(ctx context.Context) (changed bool) {
	entries, _ := os.ReadDir(p.registry()) // Most hosts have no such directory.
	found := map[string]socket{}
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil || info.Mode().Type() != os.ModeSocket || strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		s, known := p.sockets[entry.Name()]
		if isNew := !known || !s.made.Equal(info.ModTime()); isNew || s.problem != nil {
			s.made = info.ModTime()
			s.plugin, s.problem = register(ctx, filepath.Join(p.registry(), entry.Name()))
			changed = changed || s.problem == nil
			if s.plugin.driver != "" {
				p.Log.Info("found a CSI driver", "driver", s.plugin.driver)
			} else if isNew && s.problem != nil {
				p.Log.Warn("a plugin of the host does not answer yet", "socket", entry.Name(), "error", s.problem)
			}
		}
		found[entry.Name()] = s
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	changed = changed || len(found) != len(p.sockets)
	p.sockets = found
	return changed
}

// register reports only a success to the plugin. It would exit after a failure, although a kubelet may be using it.
func register(ctx context.Context, path string) (found plugin, err error) {
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	conn, err := dial(path)
	if err != nil {
		return plugin{}, err
	}
	defer conn.Close()
	registrar := registration.NewRegistrationClient(conn)
	info, err := registrar.GetInfo(ctx, &registration.InfoRequest{})
	if err != nil || info.GetType() != registration.CSIPlugin {
		return plugin{}, err
	}
	if !slices.ContainsFunc(info.GetSupportedVersions(), func(v string) bool { return strings.HasPrefix(strings.TrimPrefix(v, "v"), "1.") }) {
		return plugin{}, fmt.Errorf("the driver %.63s does not speak version 1 of CSI", info.GetName())
	}
	found = plugin{driver: info.GetName(), endpoint: info.GetEndpoint()}
	if found.endpoint == "" {
		found.endpoint = path
	}
	if err = found.call(ctx, found.describe); err == nil {
		_, err = registrar.NotifyRegistrationStatus(ctx, &registration.RegistrationStatus{PluginRegistered: true})
	}
	if err != nil {
		return plugin{}, err
	}
	return found, nil
}

func (pl *plugin) describe(ctx context.Context, node csi.NodeClient) (err error) {
	if pl.node, err = node.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{}); err != nil {
		return err
	}
	can, err := node.NodeGetCapabilities(ctx, &csi.NodeGetCapabilitiesRequest{})
	for _, c := range can.GetCapabilities() {
		pl.stages = pl.stages || c.GetRpc().GetType() == csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME
		pl.expands = pl.expands || c.GetRpc().GetType() == csi.NodeServiceCapability_RPC_EXPAND_VOLUME
	}
	return err
}

func dial(path string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+path, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithAuthority("localhost"))
}

// call has a connection of its own, so that a plugin may restart at any time.
func (pl *plugin) call(ctx context.Context, requests func(context.Context, csi.NodeClient) error) error {
	const timeout = 2 * time.Minute
	conn, err := dial(pl.endpoint)
	if err == nil {
		defer conn.Close()
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		err = requests(ctx, csi.NewNodeClient(conn))
	}
	if err != nil {
		return fmt.Errorf("the CSI driver %s: %w", pl.driver, err)
	}
	return nil
}

// all returns the newest plugin of each driver.
func (p *Plugins) all() map[string]plugin {
	p.mu.Lock()
	defer p.mu.Unlock()
	plugins := map[string]plugin{}
	for _, s := range slices.SortedFunc(maps.Values(p.sockets), func(a, b socket) int { return a.made.Compare(b.made) }) {
		if s.plugin.driver != "" {
			plugins[s.plugin.driver] = s.plugin
		}
	}
	return plugins
}

func (p *Plugins) find(driver string) (plugin, error) {
	found, has := p.all()[driver]
	if !has {
		return found, errors.New("the CSI driver " + driver + " has no node plugin on this host, which would have a socket in " + p.registry())
	}
	return found, nil
}
