package snapshot

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/test/testenv"
)

const hostedPath = "project/team/vms"

// newHostedRig keeps all VMs in one repository, and has the owner's credentials.
func newHostedRig(t *testing.T, model testenv.Model) (*rig, *testenv.Hosted) {
	t.Parallel()
	hosted := testenv.NewHosted(t, model)
	if !model.CreatesRepositories {
		hosted.Create(hostedPath)
	}
	remote := testenv.Value(OpenRemote(hosted.Address+"/"+hostedPath, Options{Layout: SingleRepository}))(t)
	return &rig{T: t, server: hosted.Registry, Remote: remote.For(loggedIn(hosted, testenv.Owner))}, hosted
}

func loggedIn(hosted *testenv.Hosted, accounts ...string) (c Caller) {
	for _, account := range accounts {
		c.Keychains = append(c.Keychains, hosted.Login(account))
	}
	return c
}

func (r *rig) push(vm string, g *guest) Stored {
	r.Helper()
	return testenv.Value(r.Push(r.Context(), vm, g.dir, mine))(r)
}

func inEachRegistry(t *testing.T, test func(r *rig, hosted *testenv.Hosted)) {
	t.Parallel()
	for _, model := range testenv.Models {
		t.Run(model.Name, func(t *testing.T) { test(newHostedRig(t, model)) })
	}
}

func TestARefusalNeverCountsAsAbsence(t *testing.T) {
	inEachRegistry(t, func(r *rig, hosted *testenv.Hosted) {
		wantUnknown := func() {
			r.Helper()
			for _, caller := range []Caller{loggedIn(hosted), loggedIn(hosted, testenv.Outsider), {Keychains: []authn.Keychain{unreadKeychain{}}}} {
				if _, err := r.For(caller).Lookup(r.Context(), "desk", ""); err == nil || errors.Is(err, ErrAbsent) {
					r.Errorf("with %d keychains: %v", len(caller.Keychains), err)
				}
			}
		}
		wantUnknown()
		if _, err := r.For(loggedIn(hosted, testenv.Outsider, testenv.Owner)).Lookup(r.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
			r.Errorf("the owner is told: %v", err)
		}
		r.push("desk", newGuest(r.T, 1, mib).save("me"))
		wantUnknown()
	})
}

func TestCheckingATagTakesAtMostThreeRequests(t *testing.T) {
	inEachRegistry(t, func(r *rig, hosted *testenv.Hosted) {
		check := func(when string, remote *Remote, vm, want string, most int) {
			r.Helper()
			hosted.Requests()
			digest, err := remote.TagDigest(r.Context(), vm)
			requests := hosted.Requests()
			fetches := slices.ContainsFunc(requests, func(request string) bool { return strings.HasPrefix(request, "GET /v2/"+hostedPath) })
			if digest != want || (err == nil) != (want != "") || len(requests) > most || fetches {
				r.Errorf("%s: %q and %v, after %q", when, digest, err, requests)
			}
		}
		check("without a snapshot", r.Remote, "desk", "", 3)
		desk, lamp := r.push("desk", newGuest(r.T, 1, mib).save("me")).Digest, r.push("lamp", newGuest(r.T, 2, mib).save("me")).Digest
		check("the first time", r.Remote, "desk", desk, 3)
		check("the second time", r.Remote, "desk", desk, 1)
		check("for another VM", r.Remote, "lamp", lamp, 1)
		hosted.ExpireTokens()
		check("with an expired token", r.Remote, "desk", desk, 3)

		// The owner's token is cached now, and must not be used for anyone else.
		check("as an outsider", r.For(loggedIn(hosted, testenv.Outsider)), "desk", "", 3)
		check("as the owner again", r.Remote, "desk", desk, 3)
		check("without credentials", r.For(Caller{}), "desk", "", 3)

		both := r.For(loggedIn(hosted, testenv.Outsider, testenv.Owner))
		testenv.Value(both.Lookup(r.Context(), "desk", ""))(r)
		check("once a lookup has found the credential", both, "desk", desk, 3)

		var throttled atomic.Int32
		r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
			throttled.Add(1)
			return testenv.Status(http.StatusTooManyRequests)(w, request)
		})
		if _, err := r.TagDigest(r.Context(), "desk"); err == nil || throttled.Load() != 1 {
			r.Errorf("when throttled: %v, after %d requests", err, throttled.Load())
		}
	})
}

func TestABlobGetsPastALimitOnRequests(t *testing.T) {
	t.Parallel()
	// cutOff ends any request larger than 1 MiB, as a proxy's time limit would on a slow link.
	cutOff := func(end testenv.Fault) func(*testenv.Hosted) {
		return func(hosted *testenv.Hosted) {
			hosted.Break(func(w http.ResponseWriter, request *http.Request) bool {
				body, _ := io.ReadAll(io.LimitReader(request.Body, mib+1))
				request.Body = io.NopCloser(bytes.NewReader(body))
				return len(body) > mib && end(w, request)
			})
		}
	}
	limit := func(bytes int) func(*testenv.Hosted) {
		return func(hosted *testenv.Hosted) { hosted.LimitBodies(bytes) }
	}
	for name, c := range map[string]struct {
		model testenv.Model
		size  int
		limit func(*testenv.Hosted)
	}{
		"nginx's default":         {testenv.Harbor, 3 * mib, limit(mib)},
		"a time-out":              {testenv.Quay, 3 * mib, cutOff(testenv.Status(http.StatusGatewayTimeout))},
		"a closed connection":     {testenv.Quay, 3 * mib, cutOff(func(http.ResponseWriter, *http.Request) bool { panic(http.ErrAbortHandler) })},
		"GHCR's largest chunk":    {testenv.GHCR, 10 * mib, limit(9 * mib)},
		"ECR's smallest chunk":    {testenv.ECR, 12 * mib, limit(11 * mib)},
		"no chunks, and no limit": {testenv.ArtifactRegistry, 10 * mib, limit(0)},
	} {
		t.Run(name, func(t *testing.T) {
			r, hosted := newHostedRig(t, c.model)
			c.limit(hosted)
			g := newGuest(t, 1, c.size).save("me")
			r.push("desk", g)
			r.wantStored("desk", g)

			// The next upload must start with the chunk size that worked, so that no request is
			// abandoned.
			g.scramble(g.memory[:c.size])
			hosted.Requests()
			r.push("desk", g.save("me"))
			open := 0
			for _, request := range hosted.Requests() {
				if method, path, _ := strings.Cut(request, " "); strings.Contains(path, "/uploads/") {
					open += map[string]int{http.MethodPost: 1, http.MethodPut: -1}[method]
				}
			}
			if open != 0 {
				t.Errorf("%d uploads were abandoned", open)
			}
		})
	}
}

func TestALimitThatNoChunkGetsPastIsNamed(t *testing.T) {
	t.Parallel()
	for limit, model := range map[int]testenv.Model{100 << 10: testenv.Harbor, mib: testenv.ArtifactRegistry} {
		t.Run(model.Name, func(t *testing.T) {
			r, hosted := newHostedRig(t, model)
			g := newGuest(t, 1, 2*mib).save("me")
			hosted.LimitBodies(limit)
			_, err := r.Push(t.Context(), "desk", g.dir, mine)
			testenv.Refused(t, err, "cut off a large upload", "413")
			hosted.LimitBodies(0)
			r.push("desk", g)
			r.wantStored("desk", g)
		})
	}
}

func TestASingleRepositoryKeepsNamesAndTagsApart(t *testing.T) {
	inEachRegistry(t, func(r *rig, _ *testenv.Hosted) {
		if listed := testenv.Value(r.Names(r.Context()))(r); len(listed) > 0 {
			r.Errorf("an empty registry has %q", listed)
		}
		long := strings.Repeat("a", MaxName-1)
		names := []string{long + "a", long + "b", "desk", "desk__team"}
		// All VMs push the same snapshot, so their manifests differ only in the name.
		g := newGuest(r.T, 1, 4*pageSize).save("me")
		var digest string
		for _, vm := range names {
			digest = r.push(vm, g).Digest
		}
		testenv.Must(r, r.At(LatestTag).Retag(r.Context(), "desk__team", digest, mine))
		testenv.Value(r.At("v1").Push(r.Context(), "base/go", g.dir, mine))(r)
		if listed := testenv.Value(r.Names(r.Context()))(r); !slices.Equal(listed, names) {
			r.Errorf("the names are %q", listed)
		}

		// Putting a tag back must not change the digest that a VM's record has.
		testenv.Must(r, r.Retag(r.Context(), "desk__team", digest, mine))
		if now := testenv.Value(r.TagDigest(r.Context(), "desk__team"))(r); now != digest {
			r.Errorf("the digest changed from %s to %s", digest, now)
		}

		for _, vm := range []string{long + "a", "desk__team"} {
			testenv.Must(r, r.Remove(r.Context(), vm))
			if _, err := r.Lookup(r.Context(), vm, ""); !errors.Is(err, ErrAbsent) {
				r.Errorf("after its removal: %v", err)
			}
		}
		r.wantStored(long+"b", g)
		r.wantStored("desk", g)
		for _, text := range []string{"desk__team", "base/go:v1", r.prefix + "/base/go:v1", r.At("v1").Reference("base/go")} {
			template := testenv.Value(r.ParseTemplate(text))(r)
			testenv.Value(r.At(template.Tag).Lookup(r.Context(), template.Name, template.Digest))(r)
		}
	})
}
