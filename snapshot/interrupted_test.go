package snapshot

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/test/testenv"
)

var unavailable = testenv.Status(http.StatusServiceUnavailable)

func TestAnInterruptedPushKeepsTheOldSnapshotAndResendsNothing(t *testing.T) {
	r := newRig(t)
	r.useKeys(key(1))
	old, g := newGuest(t, 1, mib), newGuest(t, 2, 8*mib)
	r.hibernate(old)

	seen := r.watch(when(http.MethodPost, "/uploads/", after(2, unavailable)))
	_, done, err := r.try(g.save("me"))
	testenv.Refused(t, err, "503", "/vms/desk:hibernate")
	first := seen.bytes()
	if done.Changed != 4*mib {
		t.Fatalf("%d bytes were finished", done.Changed)
	}
	g.wantIn(g.dir)
	r.wantStored("desk", old)

	// The guest is also woken between the attempts.
	r.restart()
	g.scramble(g.page(2))
	seen = r.watch(when(http.MethodPut, "/manifests/", unavailable))
	_, _, err = r.try(g.save("me"))
	testenv.Refused(t, err, "503")
	if first+seen.bytes() > 8*mib+overhead {
		t.Errorf("%d and then %d bytes were sent", first, seen.bytes())
	}
	r.wantStored("desk", old)

	r.restart()
	seen = r.watch(nil)
	if _, _, err := r.try(g); err != nil || seen.count(http.MethodPost, "") > 0 {
		t.Errorf("%v, after %q", err, seen.requests)
	}
	r.wantStored("desk", g)
}

func TestAnInterruptedPullFetchesNoPackTwice(t *testing.T) {
	r := newRig(t)
	g, old := newGuest(t, 1, 8*mib), newGuest(t, 2, mib).save("me")
	copy(g.disk, g.memory[mib:])
	stored, _ := r.hibernate(g)
	last := stored.packs[len(stored.packs)-1].Digest.String()
	first := r.watch(when(http.MethodGet, last, unavailable))
	testenv.Refused(t, r.pull("desk", old.dir), "503")
	old.wantIn(old.dir)

	r.restart()
	second := r.watch(nil)
	testenv.Must(t, r.pull("desk", old.dir))
	g.wantIn(old.dir)
	for _, pack := range stored.packs {
		if n := first.count(http.MethodGet, pack.Digest.String()) + second.count(http.MethodGet, pack.Digest.String()); n != 1 {
			t.Errorf("a pack was fetched %d times", n)
		}
	}
}

func TestHalfOfAnOlderPullIsNotMixedIn(t *testing.T) {
	r := newRig(t)
	g, dir := newGuest(t, 1, 4*mib), filepath.Join(t.TempDir(), "pulled")
	stored, _ := r.hibernate(g)
	r.server.Break(when(http.MethodGet, stored.packs[len(stored.packs)-1].Digest.String(), unavailable))
	testenv.Refused(t, r.pull("desk", dir), "503")
	r.server.Break(nil)
	clear(g.memory[:mib/2])
	r.hibernate(g)
	testenv.Must(t, r.pull("desk", dir))
	g.wantIn(dir)
}

func TestThrottlingAndCapsOnlyCauseDelay(t *testing.T) {
	r := newRig(t)
	var requests, throttled atomic.Int32
	r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
		body, _ := io.ReadAll(request.Body)
		request.Body = io.NopCloser(bytes.NewReader(body))
		switch {
		case int64(len(body)) > smallLimits.MaxBytes+mib/2:
			w.WriteHeader(http.StatusRequestEntityTooLarge)
		case requests.Add(1)%4 == 0:
			throttled.Add(1)
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(http.StatusTooManyRequests)
		default:
			return false
		}
		return true
	})
	g := newGuest(t, 1, 16*mib)
	if stored, done := r.hibernate(g); len(stored.packs) > smallLimits.Packs || done.Changed != 16*mib || throttled.Load() < 10 {
		t.Errorf("%d packs, %+v, %d requests throttled", len(stored.packs), done, throttled.Load())
	}
	r.wantStored("desk", g)

	_, _, err := r.try(newGuest(t, 2, 24*mib).save("me"))
	testenv.Refused(t, err, "even when compressed")
	r.wantStored("desk", g)
}

func TestAStalledTransferEnds(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 2*mib)
	stored, _ := r.hibernate(g)
	g.scramble(g.memory[:mib])
	g.save("me")
	r.client = registry.New(registry.Options{Stall: 300 * time.Millisecond})
	// These requests hang, so only a timeout can end them, however slow the test machine is.
	r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
		if request.Method != http.MethodPatch && (request.Method != http.MethodGet || !strings.Contains(request.URL.Path, stored.packs[0].Digest.Hex)) {
			return false
		}
		if request.Method == http.MethodGet {
			_, _ = w.Write(make([]byte, 8))
			_ = http.NewResponseController(w).Flush()
		}
		_, _ = io.Copy(io.Discard, request.Body)
		<-request.Context().Done()
		return true
	})
	_, _, err := r.try(g)
	testenv.Refused(t, err, "timeout")
	testenv.Refused(t, r.pull("desk", t.TempDir()), "timeout")

	r.restart()
	r.server.Break(nil)
	r.hibernate(g)
	r.wantStored("desk", g)
}

// tokens is a token server whose tokens expire while a blob is being sent.
type tokens struct {
	address string
	mu      sync.Mutex
	// current is the oldest token that is still valid.
	current, issued int
}

func (s *tokens) guard(w http.ResponseWriter, request *http.Request) bool {
	body, _ := io.ReadAll(request.Body)
	request.Body = io.NopCloser(bytes.NewReader(body))
	s.mu.Lock()
	defer s.mu.Unlock()
	if request.URL.Path == "/token" {
		if user, password, _ := request.BasicAuth(); user != "node" || password != "right" {
			w.WriteHeader(http.StatusUnauthorized)
			return true
		}
		s.issued++
		_ = json.NewEncoder(w).Encode(map[string]string{"token": fmt.Sprint(s.issued)})
		return true
	}
	var token int
	if _, err := fmt.Sscanf(request.Header.Get("Authorization"), "Bearer %d", &token); err != nil || token < s.current {
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="test"`, s.address))
		w.WriteHeader(http.StatusUnauthorized)
		return true
	}
	if request.Method == http.MethodPatch || request.Method == http.MethodPost {
		s.current = s.issued + 1
	}
	return false
}

func TestCredentialsAreTriedInTurnAndRenewed(t *testing.T) {
	r := newRig(t)
	r.limits.StreamPages = maxPages // With several streams, one could expire another's new token.
	server := &tokens{address: r.server.Address}
	r.server.Break(server.guard)
	g := newGuest(t, 1, 3*mib).save("me")
	login := func(password string) authn.Keychain {
		return registry.Logins{r.server.Address: {Username: "node", Password: password}}
	}

	r.caller.Keychains = []authn.Keychain{login("wrong")}
	_, err := r.Push(t.Context(), "desk", g.dir, mine)
	testenv.Refused(t, err, "401")
	if strings.Contains(err.Error(), "wrong") {
		t.Errorf("the password is shown: %v", err)
	}
	r.caller.Keychains = append(r.caller.Keychains, login("right"))
	testenv.Value(r.Push(t.Context(), "desk", g.dir, mine))(t)
	r.wantStored("desk", g)
	if server.issued < 8 {
		t.Errorf("only %d tokens were needed", server.issued)
	}
}

type unreadKeychain struct{}

func (unreadKeychain) Resolve(authn.Resource) (authn.Authenticator, error) {
	return nil, os.ErrDeadlineExceeded
}

func TestWhatARegistryTellsAStrangerProvesNoAbsence(t *testing.T) {
	r := newRig(t)
	for _, keychain := range []authn.Keychain{registry.Logins{r.server.Address: {Username: "node", Password: "expired"}}, unreadKeychain{}} {
		r.caller.Keychains = []authn.Keychain{keychain}
		r.server.Break(nil)
		if _, err := r.Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
			t.Errorf("where everyone is a stranger: %v", err)
		}
		r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			_, _, known := request.BasicAuth()
			return (known || request.URL.Path == "/v2/") && testenv.Status(http.StatusUnauthorized)(w, request)
		})
		if _, err := r.Lookup(t.Context(), "desk", ""); err == nil || errors.Is(err, ErrAbsent) || r.Retire(t.Context(), "desk", mine) == nil {
			t.Error(err)
		}
	}
}

func TestATagWhoseConfigIsLostCanStillBeReplacedByItsOwner(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	lose := func() {
		stored, _ := r.hibernate(g)
		var manifest struct{ Config struct{ Digest string } }
		testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(r.server.Blob(stored.Digest)))(t), &manifest))
		testenv.Must(t, os.Remove(r.server.Blob(manifest.Config.Digest)))
		if found, err := r.Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrDamaged) || found.ID != stored.ID {
			t.Fatal(found.ID, err)
		}
	}
	lose()
	if _, err := r.Push(t.Context(), "desk", g.dir, Lineage{Writer: "them"}); !errors.Is(err, ErrConflict) {
		t.Error(err)
	}
	testenv.Value(r.Push(t.Context(), "desk", g.dir, mine))(t)
	r.wantStored("desk", g)
	lose()
	testenv.Must(t, r.Retire(t.Context(), "desk", mine))
	if _, err := r.Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
		t.Error(err)
	}
}

func TestABlobThatTheRegistryDiscardsIsSentAgain(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 4*mib)
	stored, _ := r.hibernate(g)
	for name, moment := range map[string]func(testenv.Fault) testenv.Fault{
		"before the push":        func(f testenv.Fault) testenv.Fault { return f },
		"during the upload":      func(f testenv.Fault) testenv.Fault { return when(http.MethodPatch, "", f) },
		"just before the commit": func(f testenv.Fault) testenv.Fault { return when(http.MethodPut, "/manifests/", f) },
	} {
		lost, once := stored.packs[0], sync.Once{}
		seen := r.watch(moment(func(http.ResponseWriter, *http.Request) bool {
			once.Do(func() { _ = os.Remove(r.server.Blob(lost.Digest.String())) })
			return false
		}))
		g.scramble(g.disk[:pageSize])
		stored, _ = r.hibernate(g)
		if seen.bytes() < int(lost.Size)-overhead || seen.bytes() > int(lost.Size)+2*overhead {
			t.Errorf("%s: %d bytes were sent for a pack of %d", name, seen.bytes(), lost.Size)
		}
		testenv.Must(t, r.Confirm(t.Context(), "desk", stored))
		r.wantStored("desk", g)
	}

	testenv.Must(t, os.Remove(r.server.Blob(stored.packs[0].Digest.String())))
	if confirm, pull := r.Confirm(t.Context(), "desk", stored), r.pull("desk", t.TempDir()); !errors.Is(confirm, ErrDamaged) || !errors.Is(pull, ErrDamaged) {
		t.Error(confirm, pull)
	}
	r.server.Break(when(http.MethodHead, "/blobs/", testenv.Status(http.StatusNotFound)))
	_, _, err := r.try(g)
	testenv.Refused(t, err, "lost a blob")
}

func TestDamageInTheRegistryReplacesNothing(t *testing.T) {
	r := newRig(t)
	g, other := newGuest(t, 1, 2*mib), newGuest(t, 2, mib).save("me")
	stored, _ := r.hibernate(g)
	testenv.Must(t, r.Verify(t.Context(), "desk", stored))
	for _, layer := range stored.layers {
		path := r.server.Blob(layer.Digest.String())
		whole := testenv.Value(os.ReadFile(path))(t)
		for what, damage := range map[string]func(){
			"its salt":    func() { testenv.Flip(t, path, 0) },
			"a length":    func() { testenv.Flip(t, path, 32) },
			"its end":     func() { testenv.Flip(t, path, layer.Size-1) },
			"shortened":   func() { testenv.Must(t, os.Truncate(path, layer.Size-1)) },
			"made longer": func() { testenv.Must(t, os.Truncate(path, layer.Size+4)) },
		} {
			damage()
			testenv.Must(t, os.RemoveAll(other.dir+PartialSuffix))
			if pull, verify := r.pull("desk", other.dir), r.Verify(t.Context(), "desk", stored); !errors.Is(pull, ErrDamaged) || !errors.Is(verify, ErrDamaged) {
				t.Errorf("%s: %v\n%v", what, pull, verify)
			}
			other.wantIn(other.dir)
			testenv.Must(t, os.WriteFile(path, whole, 0o600))
		}
	}
	testenv.Must(t, r.pull("desk", other.dir))
	g.wantIn(other.dir)
}

func TestDamageOnTheNodeIsFoundAndNeverPushed(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 2*mib)
	r.hibernate(g)
	wantSeal := func(want Seal) {
		t.Helper()
		if _, seal, err := Inspect(g.dir); seal != want || err != nil {
			t.Fatal(seal, err)
		}
	}
	for _, offset := range []int64{0, 3 * pageSize, int64(len(g.memory) - 1)} {
		wantSeal(Sealed)
		testenv.Flip(t, g.path("memory"), offset)
		wantSeal(Touched)
		_, _, err := r.try(g)
		testenv.Refused(t, err, fmt.Sprint("memory differs from what was saved, at byte ", offset/pageSize*pageSize))
		if _, err := Open(g.dir); !errors.Is(err, ErrUnreadable) {
			t.Fatal(err)
		}
		testenv.Flip(t, g.path("memory"), offset)
		testenv.Must(t, Index(t.Context(), g.dir, nil))
	}

	// Silent corruption of a disk does not change the file's modification time.
	for name, notice := range map[string]func() error{
		"verify": func() error { _, err := Verify(t.Context(), g.dir, nil); return err },
		"push":   func() error { _, _, err := r.try(g); return err },
	} {
		g.scramble(g.page(5))
		testenv.Must(t, Index(t.Context(), g.save("me").dir, nil))
		saved := testenv.Value(os.Stat(g.path("memory")))(t).ModTime()
		testenv.Flip(t, g.path("memory"), 5*pageSize)
		testenv.Must(t, os.Chtimes(g.path("memory"), time.Time{}, saved))
		if err := notice(); !errors.Is(err, ErrUnreadable) {
			t.Errorf("%s: %v", name, err)
		}
	}

	testenv.Must(t, errors.Join(Index(t.Context(), g.save("me").dir, nil), Unseal(g.dir)))
	testenv.Flip(t, g.path("memory"), 0)
	wantSeal(Unsealed)
}

func TestAPullThatCannotFitFetchesNothing(t *testing.T) {
	r := newRig(t)
	stored, _ := r.hibernate(newGuest(t, 1, 4*mib))
	seen := r.watch(nil)
	if err := r.Pull(t.Context(), "desk", stored, filepath.Join(testenv.SmallDisk(t, 3*mib), "data")); !errors.Is(err, syscall.ENOSPC) || seen.count(http.MethodGet, "/blobs/") > 0 {
		t.Error(err, seen.requests)
	}
}
