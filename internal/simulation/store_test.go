package simulation_test

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/torpor/torpor/internal/testenv"
	"github.com/torpor/torpor/snapshot"
)

const (
	registryPrefix = "registry.test/vms"
	tagPath        = "/v2/vms/" + vmName + "/manifests/" + snapshot.HibernateTag
)

// store is go-containerregistry's registry, in memory.
type store struct {
	http.Handler
	// disk is that of the snapshot under the VM's tag, or was until someone else than a node deleted that.
	disk string
	// disks has those of all that the tag has held, by digest.
	disks map[string]string
}

func newStore() *store {
	return &store{Handler: registry.New(registry.Logger(log.New(io.Discard, "", 0))), disks: map[string]string{}}
}

func (s *store) serve(r *http.Request) *http.Response {
	if r = r.Clone(r.Context()); r.Body == nil {
		r.Body = http.NoBody
	}
	defer r.Body.Close()
	answer := httptest.NewRecorder()
	s.ServeHTTP(answer, r)
	response := answer.Result()
	response.Request = r
	return response
}

func (s *store) RoundTrip(r *http.Request) (*http.Response, error) { return s.serve(r), nil }

// warmUp has the process make its codecs, whose channels would otherwise belong to the first fake clock.
func warmUp(t *testing.T) {
	dir, remote := t.TempDir(), testenv.Value(snapshot.OpenRemote(registryPrefix, snapshot.Options{Transport: newStore()}))(t)
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "disk"), []byte(blank), 0o600))
	testenv.Value(snapshot.Commit(dir, "writer", []byte("{}"), []string{"disk"}))(t)
	stored := testenv.Value(remote.Push(t.Context(), vmName, dir, snapshot.Lineage{}))(t)
	testenv.Must(t, remote.Pull(t.Context(), vmName, stored, filepath.Join(t.TempDir(), "pulled")))
}

func (s *store) untag() {
	_ = s.serve(httptest.NewRequestWithContext(context.Background(), http.MethodDelete, tagPath, http.NoBody)).Body.Close()
}

// RoundTrip makes a step of each request for a manifest. Blobs change nothing until one names them.
func (d *daemon) RoundTrip(r *http.Request) (*http.Response, error) {
	what, err := r.Method+" "+strings.TrimPrefix(r.URL.Path[:min(len(r.URL.Path), 40)], "/v2/vms/"), d.cutOff(&d.registryCut)
	manifest := path.Base(path.Dir(r.URL.Path)) == "manifests"
	if manifest {
		err = d.reach(r.Context(), &d.registryCut, what)
	}
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, err
	}
	response := d.store.serve(r)
	if !manifest || r.Method == http.MethodGet || r.Method == http.MethodHead {
		return response, nil
	}
	if digest := response.Header.Get("Docker-Content-Digest"); r.URL.Path == tagPath && response.StatusCode/100 == 2 {
		if _, known := d.store.disks[digest]; !known && r.Method == http.MethodPut {
			if d.store.disks[digest] = d.savedDisk(); d.store.disks[digest] == "" {
				d.violate("the tag is given to a VM that is not hibernated")
			}
		}
		d.store.disk = d.store.disks[digest]
	}
	return response, d.reach(r.Context(), &d.registryCut, "has the answer to "+what)
}
