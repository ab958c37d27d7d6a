package agent

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/torpor/torpor/internal/guest"
)

// The command of a fork, a clone or a replacement pod was started for another pod, and has that pod's mounts.

// mountFor gives a running command this pod's volumes of files, such as its token, and takes the other pod's secrets from it.
func (f *files) mountFor(pod string, r *run, c guest.Container) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// Parents come before the paths inside them.
	for _, m := range slices.SortedStableFunc(slices.Values(c.Mounts), func(a, b guest.Mount) int { return len(a.Path) - len(b.Path) }) {
		key := mountKey{c.Name, m.Path}
		old, mounted := r.mounts[m.Path]
		if m.Medium != guest.OfFiles || mounted && (old.pod == pod || old.holdsData) {
			continue
		}
		// Only a subPath does not follow its volume by itself.
		if !mounted || !reflect.DeepEqual(f.staged[key], m) {
			if failed := f.mountAnew(key, m, r.pid, slices.Collect(maps.Keys(r.mounts))); failed != nil {
				err = errors.Join(err, mountError(m, failed))
				continue
			}
		}
		r.mounts[m.Path] = runMount{pod: pod}
	}
	// Without a workload, some of the container's mounts may only be missing for now.
	for path, old := range r.mounts {
		if key := (mountKey{c.Name, path}); c.Workload != nil && old.pod != pod && f.staged[key].Secret {
			err = errors.Join(err, f.empty(key))
		}
	}
	return err
}

// mountAnew keeps the mount's earlier files until the new ones are in place, because volumes may be mounted among them.
func (f *files) mountAnew(key mountKey, m guest.Mount, pid int, mounted []string) error {
	dir := key.stagingDir()
	aside := dir + "-" + rand.Text()
	if err := cmp.Or(os.MkdirAll(dir, 0o755), os.Rename(dir, aside)); err != nil {
		return err
	}
	earlier := f.staged[key]
	delete(f.staged, key)
	source, err := f.source(key, m)
	if err == nil {
		err = bindOf(source, m).AddTo(pid, mounted)
	}
	if err != nil {
		f.staged[key] = earlier
		return errors.Join(err, os.RemoveAll(dir), os.Rename(aside, dir))
	}
	return os.RemoveAll(aside)
}

// empty takes the content out of a mount's files. The mount itself stays, because volumes may be mounted inside it.
func (f *files) empty(key mountKey) error {
	// A file that is mounted by itself, as a subPath, outlasts its removal.
	err := filepath.WalkDir(key.stagingDir(), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		return os.Truncate(path, 0)
	})
	if err != nil {
		return err
	}
	m := f.staged[key]
	m.Files, m.Secret = nil, false
	if m.SubPath != "" {
		f.staged[key] = m
		return nil
	}
	_, err = f.stage(key, m)
	return err
}
