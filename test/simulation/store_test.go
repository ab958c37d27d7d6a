package simulation_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

const (
	registryPrefix = "registry.test/vms"
	// forksDisk stands for the disk of a fork, which is never its parent's copy. It is checked when the fork runs.
	forksDisk = "a fork's"
)

// store is go-containerregistry's registry, in memory, with a way to go back in time.
type store struct {
	http.Handler
	content
	backup *content
	// harmed is true once someone other than a node has changed it, and harmedNames has the VM names that had a tag then.
	harmed      bool
	harmedNames map[string]bool
	// disks and packs have the disk and the last layer of every snapshot that a tag has held, by digest.
	disks, packs map[string]string
	layers       map[string][]string
	// tagged has, by path, the disk that a node has last put under each tag.
	tagged map[string]string
	// restored lists the disks that were under a tag after a restore.
	restored []string
}

// content is all that a registry holds.
type content struct {
	blobs *blobs
	// manifests is by path, which ends with a tag or a digest.
	manifests map[string][]byte
}

func (c content) clone() content {
	return content{&blobs{data: maps.Clone(c.blobs.data), rotten: maps.Clone(c.blobs.rotten)}, maps.Clone(c.manifests)}
}

func newStore() *store {
	s := &store{disks: map[string]string{}, packs: map[string]string{}, layers: map[string][]string{}, tagged: map[string]string{}, harmedNames: map[string]bool{}}
	s.lose()
	return s
}

// open replaces the registry with one that has the given content.
func (s *store) open(c content) {
	s.content = c.clone()
	s.Handler = registry.New(registry.Logger(log.New(io.Discard, "", 0)), registry.WithBlobHandler(s.blobs))
	for _, path := range slices.Sorted(maps.Keys(c.manifests)) {
		r := httptest.NewRequestWithContext(context.Background(), http.MethodPut, path, bytes.NewReader(c.manifests[path]))
		r.Header.Set("Content-Type", string(types.OCIManifestSchema1))
		_ = s.serve(r).Body.Close()
	}
}

func (s *store) lose() {
	s.open(content{&blobs{data: map[string][]byte{}, rotten: map[string]bool{}}, map[string][]byte{}})
}

func (s *store) backUp() { s.backup = new(s.clone()) }

func (s *store) restore() {
	s.open(*s.backup)
	for path, manifest := range s.manifests {
		if isHibernateTag(path) {
			s.restored = append(s.restored, s.disks[digestOf(manifest)])
		}
	}
}

func (s *store) untag() {
	for path := range s.manifests {
		if isHibernateTag(path) {
			_ = s.serve(httptest.NewRequestWithContext(context.Background(), http.MethodDelete, path, http.NoBody)).Body.Close()
		}
	}
}

// rot damages the last layer of each tagged snapshot.
func (s *store) rot() {
	for path, manifest := range s.manifests {
		if isHibernateTag(path) {
			s.blobs.rotten[s.packs[digestOf(manifest)]] = true
		}
	}
}

func isHibernateTag(path string) bool {
	return strings.HasSuffix(path, "/manifests/"+snapshot.HibernateTag)
}

func repositoryOf(manifest string) string { return path.Base(path.Dir(path.Dir(manifest))) }

func digestOf(manifest []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(manifest)) }

func (s *store) isWhole(digest string) bool {
	return !slices.ContainsFunc(s.layers[digest], func(layer string) bool { return s.blobs.data[layer] == nil || s.blobs.rotten[layer] })
}

// hasWhole reports whether a snapshot with the given disk can be pulled. Once a Lease names one, no other will do
// although it has the same disk. Each push of that one has a digest of its own, so another push can be found only by a tag.
func (s *store) hasWhole(disk string, leases []ownership.Lease) bool {
	var named ownership.Entry
	for _, lease := range leases {
		for _, e := range lease.Entries {
			if s.disks[e.Digest] == disk {
				named = e
			}
		}
	}
	for at, manifest := range s.manifests {
		digest := digestOf(manifest)
		tagged := path.Base(at) != digest && bytes.Contains(manifest, []byte(named.Snapshot))
		if (named.Digest == "" || named.Digest == digest || tagged) && s.disks[digest] == disk && s.isWhole(digest) {
			return true
		}
	}
	return false
}

func (s *store) taggedByNode(disk string) bool {
	return slices.Contains(slices.Collect(maps.Values(s.tagged)), disk)
}

// adopt counts a tag that a pod has chosen to start from as one that a node has set.
func (s *store) adopt(disk string) {
	for digest, has := range s.disks {
		if has == disk {
			s.tagged[digest] = disk
		}
	}
}

func (s *store) serve(r *http.Request) *http.Response {
	r = r.Clone(r.Context())
	if r.Body == nil {
		r.Body = http.NoBody
	}
	defer r.Body.Close()
	var manifest []byte
	if isManifest(r) {
		manifest, _ = io.ReadAll(r.Body) // It is in memory.
		r.Body = io.NopCloser(bytes.NewReader(manifest))
	}
	answer := httptest.NewRecorder()
	s.ServeHTTP(answer, r)
	switch {
	case !isManifest(r) || answer.Code/100 != 2:
	case r.Method == http.MethodPut:
		s.manifests[r.URL.Path], s.manifests[path.Dir(r.URL.Path)+"/"+digestOf(manifest)] = manifest, manifest
	case r.Method == http.MethodDelete:
		delete(s.manifests, r.URL.Path)
	}
	response := answer.Result()
	response.Request = r
	return response
}

func isManifest(r *http.Request) bool { return path.Base(path.Dir(r.URL.Path)) == "manifests" }

func (s *store) RoundTrip(r *http.Request) (*http.Response, error) { return s.serve(r), nil }

// warmUp has the process make its codecs, whose channels would otherwise belong to the first fake clock.
func warmUp(t *testing.T) {
	dir, remote := t.TempDir(), testenv.Value(snapshot.OpenRemote(registryPrefix, snapshot.Options{Transport: newStore()}))(t)
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "disk"), []byte(blank), 0o600))
	testenv.Value(snapshot.Commit(dir, "writer", []byte("{}"), []string{"disk"}))(t)
	stored := testenv.Value(remote.Push(t.Context(), vmName, dir, snapshot.Lineage{}))(t)
	testenv.Must(t, remote.Pull(t.Context(), vmName, stored, filepath.Join(t.TempDir(), "pulled")))
}

// RoundTrip makes a step of each request for a manifest. Blobs change nothing until one names them.
func (d *daemon) RoundTrip(r *http.Request) (*http.Response, error) {
	s := d.store
	what, err := r.Method+" "+strings.TrimPrefix(r.URL.Path[:min(len(r.URL.Path), 56)], "/v2/vms/"), d.cutOff(&d.registryCut)
	if isManifest(r) {
		err = d.reach(r.Context(), &d.registryCut, what)
	}
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, err
	}
	response := s.serve(r)
	if !isManifest(r) && r.Method == http.MethodGet {
		d.noteRead(path.Base(r.URL.Path))
	}
	if d.past != nil && r.Method == http.MethodGet && isHibernateTag(r.URL.Path) && repositoryOf(r.URL.Path) == vmName {
		d.past.pushedAtLookup[d.node] = d.past.pushed
	}
	if !isManifest(r) || r.Method == http.MethodGet || r.Method == http.MethodHead {
		return response, nil
	}
	if tag := path.Base(r.URL.Path); response.StatusCode/100 == 2 && isHibernateTag(r.URL.Path) {
		d.noteTagged(r.URL.Path)
	} else if r.Method == http.MethodPut && (strings.HasPrefix(tag, "checkpoint-") || tag == checkpoint.StagedTag) {
		d.noteLayers(s.manifests[r.URL.Path])
		s.disks[digestOf(s.manifests[r.URL.Path])], _ = d.pull(repositoryOf(r.URL.Path), tag)
	}
	return response, d.reach(r.Context(), &d.registryCut, "has the answer to "+what)
}

// noteRead counts the read of a whole snapshot's last layer as a read of that snapshot.
func (d *daemon) noteRead(blob string) {
	s := d.store
	s.blobs.mu.Lock()
	defer s.blobs.mu.Unlock()
	for digest, pack := range s.packs {
		if pack == blob && s.isWhole(digest) {
			d.readBack[s.disks[digest]] = true
		}
	}
}

func (d *daemon) noteLayers(raw []byte) *v1.Manifest {
	s, digest, manifest := d.store, digestOf(raw), testenv.Value(v1.ParseManifest(bytes.NewReader(raw)))(d)
	for _, layer := range append([]v1.Descriptor{manifest.Config}, manifest.Layers...) {
		s.layers[digest], s.packs[digest] = append(s.layers[digest], layer.Digest.String()), layer.Digest.String()
	}
	return manifest
}

func (d *daemon) noteTagged(path string) {
	s, digest := d.store, digestOf(d.store.manifests[path])
	if _, known := s.disks[digest]; !known && s.manifests[path] != nil {
		id := d.noteLayers(s.manifests[path]).Annotations["torpor.vm/snapshot-id"]
		if id == "" { // A tag that deleting has not removed is overwritten with an empty artifact.
			delete(s.tagged, path)
			return
		}
		s.disks[digest] = d.savedDisk(id)
		switch derived := s.disks[digest] == ""; {
		case strings.HasPrefix(repositoryOf(path), forkName):
			s.disks[digest] = forksDisk
			if derived {
				d.saw("forked in the registry")
			}
		case derived && d.past != nil:
			s.disks[digest], _ = d.pull(repositoryOf(path), snapshot.HibernateTag)
			d.past.derived[id] = s.disks[digest]
		case d.past != nil && repositoryOf(path) == vmName:
			d.past.notePushed(s.disks[digest])
		}
		if s.disks[digest] == "" {
			d.violate("the tag is given to a VM that is not hibernated")
		}
	}
	s.tagged[path] = s.disks[digest]
}

// blobs is the registry's storage.
type blobs struct {
	mu     sync.Mutex
	data   map[string][]byte
	rotten map[string]bool
}

func (b *blobs) Get(_ context.Context, _ string, digest v1.Hash) (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	data, has := b.data[digest.String()]
	if !has {
		return nil, registry.ErrNotFound
	} else if b.rotten[digest.String()] {
		data = slices.Clone(data)
		data[len(data)-1] ^= 1
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

func (b *blobs) Put(_ context.Context, _ string, digest v1.Hash, from io.ReadCloser) error {
	data, err := io.ReadAll(from)
	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil {
		b.data[digest.String()], b.rotten[digest.String()] = data, false
	}
	return err
}
