package snapshot

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/klauspost/compress/zstd"

	"github.com/torpor/torpor/internal/sparse"
	"github.com/torpor/torpor/internal/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

var mine = Lineage{Writer: "me"}

type rig struct {
	*testing.T
	*Remote
	server *testenv.Registry
}

func newRig(t *testing.T) rig {
	t.Parallel()
	server := testenv.NewRegistry(t)
	return rig{t, testenv.Value(NewRemote(server.Address+"/vms/", nil))(t), server}
}

// saved commits a snapshot whose memory has noise, holes and a ragged end.
func saved(t *testing.T, writer string, seed byte) (dir string, memory []byte) {
	dir, memory = t.TempDir(), make([]byte, 5*sparse.MaxRun+123)
	noise := rand.NewChaCha8([32]byte{seed})
	_, _ = noise.Read(memory[5000 : 2*sparse.MaxRun])
	_, _ = noise.Read(memory[len(memory)-7:])
	testenv.Must(t, errors.Join(os.WriteFile(filepath.Join(dir, "memory"), memory, 0o600), os.WriteFile(filepath.Join(dir, "empty"), nil, 0o600)))
	testenv.Value(Commit(dir, writer, json.RawMessage(`{}`), []string{"memory", "empty"}))(t)
	return dir, memory
}

func (r rig) pull(dir string) error {
	stored, err := r.Lookup(r.Context(), "desk", "")
	if err != nil {
		return err
	}
	return r.Pull(r.Context(), "desk", stored, dir)
}

func (r rig) wantMemory(want []byte) {
	r.Helper()
	dir := filepath.Join(r.TempDir(), "pulled")
	testenv.Must(r, r.pull(dir))
	testenv.Value(Open(dir))(r)
	if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(dir, "memory")))(r), want) {
		r.Fatal("the memory differs")
	}
}

func TestAnInterruptedPushKeepsTheOldSnapshotAndItsOwnProgress(t *testing.T) {
	r := newRig(t)
	first, old := saved(t, "me", 1)
	testenv.Value(r.Push(t.Context(), "desk", first, mine))(t)

	second, current := saved(t, "me", 2)
	r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
		return request.Method == http.MethodPut && strings.Contains(request.URL.Path, "/manifests/") && testenv.Status(http.StatusServiceUnavailable)(w, request)
	})
	_, err := r.Push(t.Context(), "desk", second, mine)
	testenv.Refused(t, err, "503", "/vms/desk:hibernate")
	r.wantMemory(old)

	var uploads atomic.Int32
	r.server.Break(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodPost {
			uploads.Add(1)
		}
		return false
	})
	if stored := testenv.Value(r.Push(t.Context(), "desk", second, mine))(t); uploads.Load() != 0 || stored.Bytes > 2*sparse.MaxRun+8192 {
		t.Errorf("%d blobs were sent again, or holes were stored in %d bytes", uploads.Load(), stored.Bytes)
	}
	r.wantMemory(current)
}

func TestOnlyADescendantReplacesOrRetiresATag(t *testing.T) {
	r := newRig(t)
	theirs, memory := saved(t, "them", 1)
	parent := testenv.Value(r.Push(t.Context(), "desk", theirs, Lineage{Writer: "them"}))(t)
	ours, newer := saved(t, "me", 2)
	if _, err := r.Push(t.Context(), "desk", ours, mine); !errors.Is(err, ErrConflict) {
		t.Fatal(err)
	}
	testenv.Must(t, r.Retire(t.Context(), "desk", mine))
	r.wantMemory(memory)
	testenv.Value(r.Push(t.Context(), "desk", ours, Lineage{Writer: "me", Parent: parent.ID}))(t)
	r.wantMemory(newer)
}

func TestRetireWorksWhateverTheRegistryDeletes(t *testing.T) {
	r := newRig(t)
	dir, _ := saved(t, "me", 1)
	for _, refused := range []string{"nothing", "/manifests/sha256", "/manifests/"} {
		testenv.Value(r.Push(t.Context(), "desk", dir, mine))(t)
		r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
			return request.Method == http.MethodDelete && strings.Contains(request.URL.Path, refused) && testenv.Status(http.StatusMethodNotAllowed)(w, request)
		})
		for range 2 {
			testenv.Must(t, r.Retire(t.Context(), "desk", mine))
		}
		if _, err := r.Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
			t.Errorf("where deleting %s is refused: %v", refused, err)
		}
	}
}

func TestDamagedDataReplacesNothing(t *testing.T) {
	r := newRig(t)
	dir, memory := saved(t, "me", 1)
	layer := testenv.Value(r.Push(t.Context(), "desk", dir, mine))(t).layers[0].Digest.String()
	other, _ := saved(t, "me", 2)
	var forged bytes.Buffer
	f := testenv.Value(os.Open(filepath.Join(other, "memory")))(t)
	testenv.Must(t, errors.Join(writeLayer(t.Context(), &forged, f, int64(len(memory))), f.Close()))

	for _, body := range [][]byte{forged.Bytes(), forged.Bytes()[:1000], nil} {
		r.server.Break(func(w http.ResponseWriter, request *http.Request) bool {
			if strings.HasSuffix(request.URL.Path, layer) {
				_, _ = w.Write(body)
			}
			return strings.HasSuffix(request.URL.Path, layer)
		})
		testenv.Refused(t, r.pull(dir), "pull memory")
		if _, err := os.Stat(dir + ".partial"); err == nil || !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(dir, "memory")))(t), memory) {
			t.Fatal("a failed pull changed the local copy, or left files")
		}
	}
}

// publish uploads the fixture, after edits to its description and its manifest.
func (r rig) publish(edits ...string) {
	read := func(name string) []byte { return testenv.Value(os.ReadFile(filepath.Join("testdata/v1", name)))(r) }
	edit, ref := strings.NewReplacer(edits...), testenv.Value(r.tag("desk"))(r)
	var manifest v1.Manifest
	testenv.Must(r, json.Unmarshal([]byte(edit.Replace(string(read("manifest.json")))), &manifest))
	testenv.Must(r, remote.WriteLayer(ref.Context(), static.NewLayer(read("memory.zst"), layerType)))
	description := static.NewLayer([]byte(edit.Replace(string(read("snapshot.json")))), configType)
	manifest.Config = testenv.Value(r.pushBlob(r.Context(), ref.Context(), description))(r)
	testenv.Value(r.putManifest(r.Context(), ref, manifest))(r)
}

func TestAVersion1ArtifactOpens(t *testing.T) {
	r := newRig(t)
	r.publish()
	want := make([]byte, 20000)
	copy(want[4096:], "first")
	copy(want[19996:], "last")
	r.wantMemory(want)
}

func TestAnUntrustedArtifactIsRefusedByCause(t *testing.T) {
	r := newRig(t)
	for _, c := range [][3]string{
		{`"version": 1`, `"version": 2`, "newer release"},
		{"snapshot.v1", "snapshot.v2", "newer release"},
		{"vnd.torpor.snapshot.v1", "vnd.cocoonstack.snapshot.v1", "not Torpor's"},
		{`"memory"`, `"../memory"`, "not allowed"},
		{`"memory"`, `"snapshot.json"`, "not allowed"},
		{"20000", fmt.Sprint(math.MaxInt64), "up to 16 TiB"},
		{"20000", "5000", "out of bounds"},
		{"file.v1+zstd", "file.v1+gzip", "wrong type"},
	} {
		r.publish(c[0], c[1])
		testenv.Refused(t, r.pull(filepath.Join(t.TempDir(), "pulled")), ErrUnreadable.Error(), c[2])
	}
}

func TestNewRemoteNamesWhatIsWrong(t *testing.T) {
	for prefix, says := range map[string]string{
		"https://r.example/vms": "scheme", "registry/vms": "dot or a port", "r.example/VMs": "lower-case", "r.example/../x": "lower-case", "r .example": "not host",
	} {
		_, err := NewRemote(prefix, nil)
		testenv.Refused(t, err, says)
	}
}

type bounded struct {
	t         *testing.T
	size, end int64
}

func (b *bounded) WriteAt(data []byte, offset int64) (int, error) {
	if offset < b.end || offset+int64(len(data)) > b.size {
		b.t.Fatalf("%d bytes were written at %d", len(data), offset)
	}
	b.end = offset + int64(len(data))
	return len(data), nil
}

func FuzzALayerWritesEachByteOfItsFileAtMostOnce(f *testing.F) {
	for _, extents := range [][]extent{{{0, 4}, {100, 0}}, {{8, 4}, {8, 4}}, {{98, 4}}, {{math.MaxUint64 - 1, 4}}, {{0, math.MaxUint32}}} {
		var stream []byte
		for _, e := range extents {
			stream = append(testenv.Value(binary.Append(stream, binary.BigEndian, e))(f), make([]byte, min(e.Length, 4))...)
		}
		f.Add(stream)
	}
	encoder := testenv.Value(zstd.NewWriter(nil))(f)
	f.Fuzz(func(t *testing.T, stream []byte) {
		_ = readLayer(bytes.NewReader(encoder.EncodeAll(stream, nil)), &bounded{t: t, size: 100}, 100)
	})
}
