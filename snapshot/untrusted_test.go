package snapshot

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/klauspost/compress/zstd"
	"github.com/minio/minlz"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/test/testenv"
)

// forgery is an artifact with correct digests, whose content a test can make invalid.
type forgery struct {
	config
	// blobs has the content of each layer.
	blobs [][]byte
	// edit changes the manifest last, just before it is published.
	edit func(*v1.Manifest)
}

func framed(data []byte) []byte {
	var blob bytes.Buffer
	_ = frame.Write(&blob, keyring.Key{}, bytes.NewReader(data))
	return blob.Bytes()
}

func encoded(runs ...pagemap.Run) []byte {
	var data bytes.Buffer
	_, _ = pagemap.Write(&data, slices.Values(runs))
	return data.Bytes()
}

func mapOf(runs ...pagemap.Run) []byte { return framed(encoded(runs...)) }

func run(at pagemap.Place, count, number uint64) pagemap.Run {
	return pagemap.Run{At: at, Count: count, Number: number}
}

// honest returns a valid artifact, with two pages of ones in a file of four pages.
func honest() *forgery {
	return &forgery{
		config: config{
			Snapshot: Snapshot{Version: artifactVersion, ID: "forged", Machine: []byte("{}"), Files: []File{{"memory", 4 * pageSize}}},
			Pages:    2, Layers: []layer{{}, {First: 1, Pages: 2}},
		},
		blobs: [][]byte{mapOf(run(1, 2, 1)), framed(bytes.Repeat([]byte{1}, 2*pageSize))},
		edit:  func(*v1.Manifest) {},
	}
}

func (r *rig) upload(s *registry.Session, content []byte) (b pageindex.Blob) {
	var err error
	b.Digest, b.Size, err = s.Upload(r.Context(), func(w io.Writer) error {
		_, err := w.Write(content)
		return err
	})
	testenv.Must(r, err)
	return b
}

// publish also uploads the further blobs that a manifest names.
func (r *rig) publish(manifest func(*registry.Session) v1.Manifest) {
	testenv.Must(r, r.use(r.Context(), "desk", transport.PushScope, func(s *registry.Session) error {
		_, err := moveTag(r.Context(), s, HibernateTag, manifest(s))
		return err
	}))
}

func (r *rig) forge(f *forgery) {
	r.publish(func(s *registry.Session) v1.Manifest {
		for n, content := range f.blobs {
			b := r.upload(s, content)
			f.Layers[n].Digest = b.Digest
			if f.Layers[n].Size == 0 {
				f.Layers[n].Size = b.Size
			}
		}
		manifest := f.manifest(r.upload(s, testenv.Value(json.Marshal(f.config))(r)))
		f.edit(&manifest)
		return manifest
	})
}

func TestAnUntrustedArtifactIsRefusedByCause(t *testing.T) {
	r := newRig(t)
	r.forge(honest())
	testenv.Must(t, r.pull("desk", filepath.Join(t.TempDir(), "pulled")))

	encoder := testenv.Value(zstd.NewWriter(nil))(t)
	bomb := encoder.EncodeAll(make([]byte, 64*mib), nil)
	// A zstd stream does not declare its size.
	var unsized bytes.Buffer
	stream := testenv.Value(zstd.NewWriter(&unsized, zstd.WithWindowSize(64<<10)))(t)
	testenv.Value(stream.Write(make([]byte, 64*mib)))(t)
	testenv.Must(t, stream.Close())
	oneFrame := func(stored []byte) []byte {
		return append(binary.BigEndian.AppendUint32(make([]byte, frame.SaltSize), uint32(len(stored))), stored...)
	}
	manyRuns := func(count int, number uint64) (runs []pagemap.Run) {
		for n := range count {
			runs = append(runs, run(pagemap.Place(2*n), 1, number))
		}
		return runs
	}
	for _, c := range []struct {
		says  string
		spoil func(*forgery)
	}{
		{"newer release", func(f *forgery) { f.Version = 4 }},
		{"newer release", func(f *forgery) {
			f.edit = func(m *v1.Manifest) { m.ArtifactType = strings.Replace(artifactType, "v3", "v4", 1) }
		}},
		{"not Torpor's", func(f *forgery) {
			f.edit = func(m *v1.Manifest) { m.ArtifactType = "application/vnd.example.chart.v1+json" }
		}},
		{"vk-cocoon's format", func(f *forgery) {
			f.edit = func(m *v1.Manifest) { m.ArtifactType = "application/vnd.cocoonstack.snapshot.v1+json" }
		}},
		{"manifest's version", func(f *forgery) { f.Version = 1 }},
		{"description is larger", func(f *forgery) { f.edit = func(m *v1.Manifest) { m.Config.Size = 1 << 40 } }},
		{"wrong type, size or digest", func(f *forgery) { f.edit = func(m *v1.Manifest) { m.Layers = m.Layers[:1] } }},

		{"not allowed", func(f *forgery) { f.Files[0].Name = "../memory" }},
		{"not allowed", func(f *forgery) { f.Files[0].Name = "/etc/passwd" }},
		{"not allowed", func(f *forgery) { f.Files[0].Name = descriptionFile }},
		{"not allowed", func(f *forgery) { f.Files[0].Name = pageindex.Dir }},
		{"repeated", func(f *forgery) { f.Files = append(f.Files, f.Files[0]) }},
		{"up to 16 TiB", func(f *forgery) { f.Files[0].Size = math.MaxInt64 }},
		{"may have 4", func(f *forgery) { f.Pages = 5 }},
		{"may have 268435456", func(f *forgery) { f.Files[0].Size, f.Pages = 16<<40, 1<<32 }},
		{"up to 2 GiB", func(f *forgery) { f.Layers[1].Size = 3 << 30 }},
		{"far more stored pages", func(f *forgery) { f.Layers[1].Pages = math.MaxInt64 }},
		{"out of range", func(f *forgery) { f.Layers[1].First = math.MaxUint64 }},
		{"of its own", func(f *forgery) {
			f.Layers, f.blobs = append(f.Layers, layer{First: 9, Pages: 2}), append(f.blobs, f.blobs[1])
		}},
		{"and then packs", func(f *forgery) { f.Layers, f.blobs = f.Layers[1:], f.blobs[1:] }},
		{"may have 100", func(f *forgery) {
			f.edit = func(m *v1.Manifest) { m.Layers = slices.Repeat(m.Layers, 51) }
		}},

		{"out of bounds", func(f *forgery) { f.blobs[0] = mapOf(run(3, 2, 1)) }},
		{"out of bounds", func(f *forgery) { f.blobs[0] = mapOf(run(pagemap.At(1, 0), 2, 1)) }},
		{"out of range", func(f *forgery) { f.blobs[0] = mapOf(run(1, math.MaxUint64, 1)) }},
		{"out of range", func(f *forgery) { f.blobs[0] = mapOf(run(2, 1, 1), run(1, 1, 2)) }},
		{"in no pack", func(f *forgery) { f.blobs[0] = mapOf(run(1, 2, 2)) }},
		{"fewer pages", func(f *forgery) { f.blobs[0] = mapOf(run(1, 1, 1)) }},
		{"more pages", func(f *forgery) { f.Files[0].Size, f.blobs[0] = 1<<40, mapOf(manyRuns(1000, 1)...) }},
		{"too many for its pages", func(f *forgery) { f.blobs[0] = mapOf(manyRuns(100_000, pagemap.Zero)...) }},
		{"an amendment may have", func(f *forgery) {
			f.Layers, f.blobs = slices.Insert(f.Layers, 1, layer{}), slices.Insert(f.blobs, 1, framed(make([]byte, 8*mib)))
		}},

		{"at most 512 KiB", func(f *forgery) { f.blobs[1] = oneFrame(bomb) }},
		{"at most 512 KiB", func(f *forgery) { f.blobs[1] = oneFrame(unsized.Bytes()) }},
		{"at most 512 KiB", func(f *forgery) {
			f.blobs[1] = oneFrame(encoder.EncodeAll(testenv.Value(minlz.Encode(nil, make([]byte, 8*mib), minlz.LevelFastest))(t), nil))
		}},
		{"larger than any may be", func(f *forgery) { f.blobs[1] = oneFrame(make([]byte, mib)) }},
		{"for 2 pages", func(f *forgery) { f.blobs[1] = framed(make([]byte, 3*pageSize)) }},
		{"does not hold 2 pages", func(f *forgery) { f.blobs[1] = append(f.blobs[1], f.blobs[1][frame.SaltSize:]...) }},
		{"cut short", func(f *forgery) { f.blobs[1] = f.blobs[1][:len(f.blobs[1])-1] }},
	} {
		f, parent := honest(), t.TempDir()
		c.spoil(f)
		r.forge(f)
		err := r.pull("desk", filepath.Join(parent, "pulled"))
		if left, _ := os.ReadDir(parent); !errors.Is(err, ErrUnreadable) || !strings.Contains(err.Error(), c.says) || len(left) > 0 {
			t.Errorf("want %q, got %v, and %v is left", c.says, err, left)
		}
	}
}

func TestWithoutTheKeyNothingCanBeChanged(t *testing.T) {
	r := newRig(t)
	r.useKeys(key(1))
	older, _ := r.hibernate(newGuest(t, 1, mib))
	r.hibernate(newGuest(t, 2, mib))
	var genuine head
	testenv.Must(t, r.use(t.Context(), "desk", transport.PullScope, func(s *registry.Session) (err error) {
		genuine, err = readHead(t.Context(), s, s.Repository.Tag(HibernateTag))
		return err
	}))
	for says, spoil := range map[string]func(*config, *v1.Manifest){
		"was changed": func(c *config, _ *v1.Manifest) { c.Sealed[len(c.Sealed)/2]++ },
		"not encrypted with": func(c *config, m *v1.Manifest) {
			c.Sealed = testenv.Value(os.ReadFile(r.server.Blob(m.Layers[0].Digest.String())))(t)
		},
		"id or writer":         func(c *config, _ *v1.Manifest) { c.ID = older.ID },
		"anyone may have":      func(c *config, _ *v1.Manifest) { c.Key = "" },
		"type, size or digest": func(_ *config, m *v1.Manifest) { m.Layers[1].Digest = older.layers[1].Digest },
	} {
		r.publish(func(s *registry.Session) v1.Manifest {
			c, m := genuine.config, *genuine.manifest.DeepCopy()
			c.Sealed = slices.Clone(c.Sealed)
			spoil(&c, &m)
			b := r.upload(s, testenv.Value(json.Marshal(c))(t))
			m.Config.Digest, m.Config.Size = b.Digest, b.Size
			return m
		})
		testenv.Refused(t, r.pull("desk", t.TempDir()), ErrUnreadable.Error(), says)
	}
}

// blobMap serves arbitrary blobs to the decoder, as a hostile registry could.
type blobMap map[v1.Hash][]byte

func (s blobMap) Read(_ context.Context, digest v1.Hash, _ int64, read func(io.Reader) error, _ func(error) bool) error {
	return read(bytes.NewReader(s[digest]))
}

func (blobMap) ReadRange(context.Context, v1.Hash, int64, int64, func(io.Reader) error) error {
	return registry.ErrNoRanges
}

func FuzzAPullStaysWithinWhatItsDescriptionSays(f *testing.F) {
	hash := func(n int) v1.Hash { return v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%064d", n)} }
	seed := honest()
	seed.Files = append(seed.Files, File{"disk", 5000})
	seed.Layers = []layer{{Digest: hash(0), Size: 99}, {Digest: hash(1), Size: 99}, {Digest: hash(2), Size: 99, First: 1, Pages: 2}}
	description := testenv.Value(json.Marshal(seed.config))(f)
	f.Add(description, encoded(run(1, 2, 1)), []byte{}, seed.blobs[1])
	f.Add(description, encoded(run(0, 2, 1), run(3, 1, 1)), encoded(run(0, 2, pagemap.Zero), run(pagemap.At(1, pageSize), 1, 1)), seed.blobs[1])
	f.Fuzz(func(t *testing.T, description, base, amendment, pack []byte) {
		c, err := durable.Decode[config](description, artifactVersion)
		if err != nil {
			return
		}
		stored, err := head{digest: "any", config: c, manifest: c.manifest(pageindex.Blob{})}.open(keyring.Ring{{}})
		if err != nil || stored.DataBytes > 16*mib {
			return
		}
		blobs := blobMap{hash(0): framed(base), hash(1): framed(amendment), hash(2): pack}
		verified := (&pull{blobs: blobs, requests: 8, stored: stored, meter: &meter{}}).verify(t.Context())
		if verified != nil && !errors.Is(verified, ErrUnreadable) {
			t.Fatal(verified)
		} else if verified != nil || slices.ContainsFunc(stored.Files, func(f File) bool { return f.Size > 1<<40 }) {
			return
		}
		parent := t.TempDir()
		dir := filepath.Join(parent, "pulled")
		testenv.Must(t, (&pull{blobs: blobs, requests: 8, stored: stored, meter: &meter{}}).fill(t.Context(), dir))
		testenv.Value(Open(dir))(t)
		written := testenv.Value(openFiles(dir, stored.Files))(t)
		defer written.close()
		if beside := testenv.Value(os.ReadDir(parent))(t); len(beside) != 1 || written.allocated() > 2*stored.DataBytes+mib {
			t.Fatalf("%d bytes were written for %d, in %v", written.allocated(), stored.DataBytes, beside)
		}
	})
}
