package rig

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/test/testenv"
)

// ManifestRequest sends one request for a tag's manifest, as cocoon-operator does, and reports whether the tag existed.
func (r *Rig) ManifestRequest(method, repository, tag string) (bool, error) {
	host, prefix, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	request, err := http.NewRequestWithContext(r.Ctx, method, fmt.Sprintf("http://%s/v2/%s/%s/manifests/%s", host, prefix, repository, tag), nil)
	if err != nil {
		return false, err
	}
	request.Header.Set("Accept", "application/vnd.oci.image.manifest.v1+json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return false, err
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 && response.StatusCode != http.StatusNotFound {
		return false, fmt.Errorf("%s %s: %s", method, request.URL, response.Status)
	}
	return response.StatusCode/100 == 2, nil
}

// HasTag reports whether the registry has the tag for the VM of a pod in the default namespace.
func (r *Rig) HasTag(pod, tag string) bool {
	r.Helper()
	return testenv.Value(r.ManifestRequest(http.MethodHead, "vk-default-"+pod, tag))(r)
}

// Tagged reports whether the registry has the hibernate tag of the guest's VM.
func (g *Guest) Tagged() bool { return g.HasTag(g.Pod.Name, "hibernate") }

// DeleteTag deletes the hibernate tag of a pod's VM.
func (r *Rig) DeleteTag(pod string) {
	r.Helper()
	testenv.Value(r.ManifestRequest(http.MethodDelete, "vk-default-"+pod, "hibernate"))(r)
}

// AwaitUntagged waits until the hibernate tag of a pod's VM is gone.
func (r *Rig) AwaitUntagged(pod string) {
	r.Helper()
	testenv.Eventually(r, func() error { return Same("the tag's presence", fmt.Sprint(r.HasTag(pod, "hibernate")), "false") })
}

// RegistryBytes returns the size of the registry's blobs, read from its own files.
func (r *Rig) RegistryBytes() (bytes float64) {
	testenv.Must(r, filepath.WalkDir(filepath.Join(string(r.Lab), "registry/data/docker/registry/v2/blobs"), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			bytes += float64(testenv.Value(entry.Info())(r).Size())
		}
		return err
	}))
	return bytes
}

// CollectGarbage runs the registry's garbage collector.
func (r *Rig) CollectGarbage() {
	testenv.Must(r, testenv.Tools(r).CollectGarbage(r.Ctx, filepath.Join(string(r.Lab), "registry")))
}
