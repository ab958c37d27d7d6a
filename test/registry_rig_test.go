package test

import (
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/torpor/torpor/test/testenv"
)

// manifest sends one request about a tag, as the operator does, and reports whether it was there.
func (r *rig) manifest(method, repository, tag string) (bool, error) {
	host, prefix, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), "/")
	request, err := http.NewRequestWithContext(r.ctx, method, fmt.Sprintf("http://%s/v2/%s/%s/manifests/%s", host, prefix, repository, tag), nil)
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

func (r *rig) hasTag(pod, tag string) bool {
	r.Helper()
	return testenv.Value(r.manifest(http.MethodHead, "vk-default-"+pod, tag))(r)
}

func (r *rig) deleteTag(pod string) {
	r.Helper()
	testenv.Value(r.manifest(http.MethodDelete, "vk-default-"+pod, "hibernate"))(r)
}

func (r *rig) awaitUntagged(pod string) {
	r.Helper()
	testenv.Eventually(r, func() error { return same("the tag's presence", fmt.Sprint(r.hasTag(pod, "hibernate")), "false") })
}
