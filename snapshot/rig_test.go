package snapshot

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/torpor/torpor/snapshot/internal/repack"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

const mib = 1 << 20

var mine = Lineage{Writer: "me"}

// smallLimits makes a few megabytes need as many packs as gigabytes do.
var smallLimits = repack.Limits{Packs: 12, MinBytes: mib, MaxBytes: 2 * mib, StreamPages: 2 * mib / pageSize}

type rig struct {
	*testing.T
	*Remote
	server *testenv.Registry
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{T: t, server: testenv.NewRegistry(t)}
	r.restart()
	return r
}

// restart drops all state that is not on disk, as a restart of the daemon would.
func (r *rig) restart() {
	var options Options
	if r.Remote != nil {
		options.Keys = r.keys
	}
	r.Remote = testenv.Value(OpenRemote(r.server.Address+"/vms/", options))(r)
	r.limits = smallLimits
}

func key(seed byte) string { return base64.StdEncoding.EncodeToString(bytes.Repeat([]byte{seed}, 32)) }

func (r *rig) useKeys(lines ...string) {
	r.keys = func(context.Context) (string, error) { return strings.Join(lines, "\n"), nil }
}

// guest is the files of a VM, and what they should hold.
type guest struct {
	*testing.T
	dir          string
	memory, disk []byte
	random       *rand.Rand
	noise        *rand.ChaCha8
}

// newGuest returns a guest with the given amount of random data. Its files have holes, and end within
// a page.
func newGuest(t *testing.T, seed byte, noise int) *guest {
	g := &guest{T: t, dir: t.TempDir(), memory: make([]byte, 2*noise+123), disk: make([]byte, mib), noise: rand.NewChaCha8([32]byte{seed})}
	g.random = rand.New(g.noise)
	g.scramble(g.memory[2*pageSize:][:noise-2*pageSize])
	g.scramble(g.memory[len(g.memory)-7:])
	g.scramble(g.disk[pageSize:][:pageSize])
	return g
}

func (g *guest) scramble(data []byte) { _, _ = g.noise.Read(data) }

func (g *guest) page(n int) []byte { return g.memory[n*pageSize:][:pageSize] }

func (g *guest) anyPage() []byte { return g.page(g.random.IntN(len(g.memory) / pageSize)) }

func (g *guest) files() map[string][]byte {
	return map[string][]byte{"memory": g.memory, "disk": g.disk, "empty": {}}
}

func (g *guest) path(name string) string { return filepath.Join(g.dir, name) }

func (g *guest) save(writer string) *guest {
	testenv.Must(g, Revoke(g.dir))
	for name, content := range g.files() {
		testenv.Must(g, os.WriteFile(g.path(name), content, 0o600))
	}
	testenv.Value(Commit(g.dir, writer, json.RawMessage(`{"secret":"of the machine"}`), []string{"memory", "empty", "disk"}))(g)
	return g
}

func (g *guest) wantIn(dir string) {
	g.Helper()
	testenv.Value(Open(dir))(g)
	for name, want := range g.files() {
		if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(dir, name)))(g), want) {
			g.Fatalf("the %s differs", name)
		}
	}
}

func (r *rig) try(g *guest) (stored Stored, done Progress, err error) {
	stored, err = r.For(Caller{Progress: func(p Progress) { done = p }}).Push(r.Context(), "desk", g.dir, mine)
	return stored, done, err
}

// hibernate saves and pushes.
func (r *rig) hibernate(g *guest) (Stored, Progress) {
	r.Helper()
	stored, done, err := r.try(g.save("me"))
	testenv.Must(r, err)
	return stored, done
}

func (r *rig) pull(vm, dir string) error {
	stored, err := r.Lookup(r.Context(), vm, "")
	if err != nil {
		return err
	}
	return r.Pull(r.Context(), vm, stored, dir)
}

// wantStored pulls the snapshot as another node would, checks it against g, and returns its directory.
func (r *rig) wantStored(vm string, g *guest) (dir string) {
	r.Helper()
	dir = filepath.Join(r.TempDir(), "pulled")
	testenv.Must(r, r.pull(vm, dir))
	g.wantIn(dir)
	return dir
}

// traffic counts the requests and bytes that reach the registry.
type traffic struct {
	mu       sync.Mutex
	received bytes.Buffer
	requests []string
}

// watch starts to count traffic, and applies the fault if there is one.
func (r *rig) watch(fault testenv.Fault) *traffic {
	seen := &traffic{}
	r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
		if fault != nil && fault(w, request) {
			return true
		}
		body, _ := io.ReadAll(request.Body)
		request.Body = io.NopCloser(bytes.NewReader(body))
		seen.mu.Lock()
		defer seen.mu.Unlock()
		seen.received.Write(body)
		seen.requests = append(seen.requests, fmt.Sprint(request.Method, " ", request.URL))
		return false
	})
	return seen
}

func (t *traffic) bytes() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.received.Len()
}

func (t *traffic) count(method, part string) (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, request := range t.requests {
		if strings.HasPrefix(request, method) && strings.Contains(request, part) {
			n++
		}
	}
	return n
}

// when limits a fault to the requests of one method whose URL has the given part.
func when(method, part string, fault testenv.Fault) testenv.Fault {
	return func(w http.ResponseWriter, request *http.Request) bool {
		return request.Method == method && strings.Contains(request.URL.String(), part) && fault(w, request)
	}
}

// after lets the given number of requests pass before it applies the fault.
func after(passing int, fault testenv.Fault) testenv.Fault {
	var mu sync.Mutex
	return func(w http.ResponseWriter, request *http.Request) bool {
		mu.Lock()
		passing--
		late := passing < 0
		mu.Unlock()
		return late && fault(w, request)
	}
}
