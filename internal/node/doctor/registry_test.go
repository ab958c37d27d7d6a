package doctor

import (
	"encoding/base64"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

// wantFindings runs the checks of a registry as its owner. Each wanted finding is a verdict and a part of its text.
func wantFindings(t *testing.T, hosted *testenv.Hosted, layout snapshot.Layout, want map[string]string) {
	t.Helper()
	d := &doctor{scratch: t.TempDir(), Settings: config.New(), onFinding: func(Finding) {}}
	t.Setenv("DOCKER_CONFIG", d.scratch)
	testenv.Must(t, os.WriteFile(filepath.Join(d.scratch, "config.json"), hosted.DockerConfig(), 0o600))
	d.KeyFile = filepath.Join(d.scratch, "keys")
	testenv.Must(t, os.WriteFile(d.KeyFile, []byte(base64.StdEncoding.EncodeToString(make([]byte, 32))), 0o600))
	d.Remote = testenv.Value(snapshot.OpenRemote(hosted.Address+"/project/team/vms", snapshot.Options{Layout: layout, Keys: d.Keys}))(t)
	d.checkRegistry(t.Context())
	found := map[string]Finding{}
	for _, f := range d.findings {
		found[f.Check] = f
	}
	for check, wanted := range want {
		verdict, text, _ := strings.Cut(wanted, " ")
		if f := found[check]; f.Verdict != Verdict(verdict) || !strings.Contains(f.Detail+f.Fix, text) {
			t.Errorf("%s: %+v, want %q", check, f, wanted)
		}
	}
}

func TestDoctorTriesAWholeCycleInEachRegistry(t *testing.T) {
	for _, model := range testenv.Models {
		t.Run(model.Name, func(t *testing.T) {
			hosted := testenv.NewHosted(t, model)
			want := map[string]string{"registry push": "ok", "registry pull": "ok", "registry retag": "ok", "registry delete": "warning by tag"}
			if !model.CreatesRepositories {
				wantFindings(t, hosted, snapshot.RepositoryPerVM, map[string]string{"registry push": "failed TORPOR_REGISTRY_LAYOUT=single"})
				hosted.Create("project/team/vms")
				hosted.Create("project/team/vms/" + doctorRepository)
			}
			if model.DeletesByTag {
				want["registry delete"] = "ok by tag"
			}
			wantFindings(t, hosted, snapshot.RepositoryPerVM, want)
			want["registry delete"] = "ok cocoon-operator cannot"
			wantFindings(t, hosted, snapshot.SingleRepository, want)

			if model.HasImmutableTags() {
				hosted.SetImmutable(true)
				wantFindings(t, hosted, snapshot.SingleRepository, map[string]string{"registry push": "ok", "registry retag": "failed does not let the tag change"})
			}
		})
	}
}

func TestDoctorNoticesAProxyThatLosesOrHidesATagsChange(t *testing.T) {
	hosted := testenv.NewHosted(t, testenv.GHCR)
	isManifest := func(r *http.Request, method string) bool {
		return r.Method == method && strings.Contains(r.URL.Path, "/manifests/")
	}
	hosted.Break(func(w http.ResponseWriter, r *http.Request) bool {
		return isManifest(r, http.MethodHead) && testenv.Status(http.StatusMethodNotAllowed)(w, r)
	})
	wantFindings(t, hosted, snapshot.RepositoryPerVM, map[string]string{"registry retag": "warning HEAD"})

	pushed := make(chan struct{}, 1)
	hosted.Break(func(w http.ResponseWriter, r *http.Request) bool {
		if !isManifest(r, http.MethodPut) {
			return false
		}
		select {
		case pushed <- struct{}{}:
			return false
		default:
			return testenv.Status(http.StatusCreated)(w, r)
		}
	})
	wantFindings(t, hosted, snapshot.RepositoryPerVM, map[string]string{"registry retag": "failed pushed last", "registry delete": "failed is gone"})
}

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }
