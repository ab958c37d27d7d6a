package agent

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/container"
)

const (
	// stagingDir is a tmpfs, so that no Secret reaches the disk.
	stagingDir = "/staging"
	// keptDir holds the volumes and the images that are on the disk. The main container sees it as empty.
	keptName = "/.torpor"
	keptDir  = diskDir + keptName
)

// etcFiles are the files in /etc that every container gets from the agent's own /etc.
var etcFiles = []string{"hosts", "resolv.conf", "hostname"}

func messageFile(container string) string { return filepath.Join(stagingDir, "message-"+container) }

// mountKey identifies a mount by its path, because a replacement pod may give its volumes other names.
type mountKey struct{ container, path string }

// stagingDir holds the mount's files.
func (k mountKey) stagingDir() string {
	return filepath.Join(stagingDir, fmt.Sprintf("files-%.8x", sha256.Sum256([]byte(k.container+k.path))))
}

// files manages the pod's volumes, and the files in /etc that a container runtime provides.
type files struct {
	opened chan struct{}
	// onExceeded is called when a volume on the disk has grown beyond its limit.
	onExceeded  func(message string)
	watchLimits sync.Once
	claims      claims

	mu sync.Mutex
	// written holds the content that was last written to each of etcFiles.
	written map[string]string
	// latest holds the newest mounts from the node, and staged those whose files have been written.
	latest, staged map[mountKey]guest.Mount
	// emptyDirs has the directory of each emptyDir volume that is in use, and limits the size limit of each on the disk that has one.
	emptyDirs map[string]string
	limits    map[string]int64
}

func newFiles() *files {
	return &files{
		opened: make(chan struct{}), written: map[string]string{}, claims: claims{mounted: map[string]string{}},
		latest: map[mountKey]guest.Mount{}, staged: map[mountKey]guest.Mount{}, emptyDirs: map[string]string{},
	}
}

func (f *files) open() error {
	if err := errors.Join(mountAll([]mount{{"tmpfs", stagingDir, "mode=0700"}}), os.MkdirAll("/etc", 0o755)); err != nil {
		return err
	}
	// A full disk must not keep the guest from starting. Whatever needs the directory then says so.
	_ = os.Mkdir(keptDir, 0o700)
	close(f.opened)
	return nil
}

// refresh updates the files that may change while containers run.
func (f *files) refresh(config guest.PodConfig) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := errors.Join(f.writeEtc("hosts", config.Hosts), f.writeEtc("resolv.conf", config.Resolver))
	f.limits = map[string]int64{}
	for _, c := range config.InOrder() {
		for _, m := range c.Mounts {
			key := mountKey{c.Name, m.Path}
			f.latest[key] = m
			if old, inUse := f.staged[key]; inUse && m.Medium == guest.OfFiles && old.SubPath == "" {
				m.SubPath = ""
				_, failed := f.stage(key, m)
				err = errors.Join(err, failed)
			}
			if m.Medium == guest.OnDisk && m.Bytes > 0 {
				f.limits[m.Volume] = m.Bytes
				f.watchLimits.Do(func() { go f.enforceLimits() })
			}
		}
	}
	return err
}

// writeEtc rewrites one of etcFiles, unless the content is the same as last time. So a container's own
// edits last until the node sends something new.
func (f *files) writeEtc(name, content string) error {
	if old, has := f.written[name]; has && old == content {
		return nil
	}
	if err := os.WriteFile(filepath.Join("/etc", name), []byte(content), 0o644); err != nil {
		return err
	}
	f.written[name] = content
	return nil
}

// prepare sets up the hostname, sysctls and volumes for one start of a container, and returns that container's description.
func (f *files) prepare(c guest.Container) (spec container.Spec, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	w := *c.Workload
	if err := errors.Join(os.NewSyscallError("set the hostname", unix.Sethostname([]byte(w.Hostname))), f.writeEtc("hostname", w.Hostname+"\n")); err != nil {
		return spec, err
	}
	for name, value := range w.Security.Sysctls {
		if err := os.WriteFile(filepath.Join("/proc/sys", name), []byte(value), 0); err != nil {
			return spec, fmt.Errorf("set a sysctl: %w", err)
		}
	}
	message := messageFile(c.Name)
	if err := errors.Join(os.WriteFile(message, nil, 0o666), os.Chmod(message, 0o666)); err != nil {
		return spec, err
	}

	spec = container.Spec{Root: filesOf(c.Name, c.Root()), Workload: w}
	if _, err := os.Stat(keptDir); err == nil && spec.Root == diskDir {
		spec.Hidden = keptName
	}
	if w.MessageFile != "" {
		spec.Binds = append(spec.Binds, container.Bind{Source: message, Path: w.MessageFile})
	}
	// These come before the volumes, so that a volume at the same path covers them.
	for _, name := range etcFiles {
		path := filepath.Join("/etc", name)
		spec.Binds = append(spec.Binds, container.Bind{Source: path, Path: path})
	}
	for _, m := range c.Mounts {
		key := mountKey{c.Name, m.Path}
		source, err := f.source(key, m)
		if err != nil {
			return spec, mountError(m, err)
		}
		spec.Binds = append(spec.Binds, bindOf(source, m))
	}
	spec.Workload.Env, err = f.withEnvFiles(w)
	return spec, err
}
