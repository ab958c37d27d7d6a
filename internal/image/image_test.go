package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/internal/testenv"
)

const diskSize = 64 << 20

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// imageOf makes one layer of each list of "dir/", "file=content", "link->target" and "link=>target".
func imageOf(t *testing.T, layers ...string) v1.Image {
	img := empty.Image
	for _, entries := range layers {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for entry := range strings.FieldsSeq(entries) {
			header, content := tar.Header{Name: entry, Mode: 0o755}, ""
			if from, to, ok := strings.Cut(entry, "->"); ok {
				header.Typeflag, header.Name, header.Linkname = tar.TypeSymlink, from, to
			} else if from, to, ok := strings.Cut(entry, "=>"); ok {
				header.Typeflag, header.Name, header.Linkname = tar.TypeLink, from, to
			} else {
				header.Name, content, _ = strings.Cut(entry, "=")
			}
			header.Size = int64(len(content))
			testenv.Must(t, w.WriteHeader(&header))
			testenv.Value(w.Write([]byte(content)))(t)
		}
		testenv.Must(t, w.Close())
		layer := testenv.Value(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }))(t)
		img = testenv.Value(mutate.AppendLayers(img, layer))(t)
	}
	return img
}

// listing is the reverse of imageOf, without directories.
func listing(t *testing.T, root string) string {
	var entries []string
	testenv.Must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		name := strings.TrimPrefix(path, root+"/")
		if target, err := os.Readlink(path); err == nil {
			entries = append(entries, name+"->"+target)
		} else if !entry.IsDir() {
			entries = append(entries, name+"="+string(testenv.Value(os.ReadFile(path))(t)))
		}
		return err
	}))
	return strings.Join(entries, " ")
}

func TestLayersApplyInOrder(t *testing.T) {
	for want, layers := range map[string][]string{
		"a=2":                  {"a=1", "./a=2"},
		"b=1":                  {"a=1 b=1 d/x=1", ".wh.a .wh.d"},
		"d/new=2 d/s/kept=2":   {"d/old=1 d/s/old=1", "d/new=2 d/s/kept=2 d/.wh..wh..opq"},
		"a=2 link=1":           {"a=1 link=>a", "a=2"},
		"bin->/usr usr/tool=2": {"usr/ bin->/usr", "bin/tool=2"},
		"d=2 f/x=2":            {"d/x=1 f=1", "d=2 f/ f/x=2"},
	} {
		root := filepath.Join(t.TempDir(), "root")
		testenv.Must(t, unpack(t.Context(), imageOf(t, layers...), root, diskSize))
		if got := listing(t, root); got != want {
			t.Errorf("%q gave %q, want %q", layers, got, want)
		}
	}
}

func TestNoLayerReachesOutsideItsDisk(t *testing.T) {
	for _, entries := range []string{
		"../secret=owned", "OUTSIDE/secret=owned", "up->.. up/secret=owned", "abs->OUTSIDE abs/secret=owned",
		"file->OUTSIDE/secret file=owned", "abs->OUTSIDE abs/.wh.secret", "abs->OUTSIDE abs/.wh..wh..opq", "../.wh.secret", ".wh...",
		"hard=>../secret", "abs->OUTSIDE hard=>abs/secret", "abs->OUTSIDE/secret hard=>abs", "abs->OUTSIDE abs/", "loop->loop loop/x=1",
	} {
		outside := t.TempDir()
		secret := filepath.Join(outside, "secret")
		testenv.Must(t, os.WriteFile(secret, []byte("safe"), 0o600))
		err := unpack(t.Context(), imageOf(t, strings.ReplaceAll(entries, "OUTSIDE", outside)), filepath.Join(outside, "root"), diskSize)

		var stat syscall.Stat_t
		content, _ := os.ReadFile(secret)
		if syscall.Stat(secret, &stat) != nil || string(content) != "safe" || stat.Nlink != 1 || stat.Mode&0o777 != 0o600 || len(testenv.Value(os.ReadDir(outside))(t)) != 2 {
			t.Errorf("%q changed what is outside (%v)", entries, err)
		}
	}
}

func TestAnImageIsConvertedOnceAndCopiedPrivately(t *testing.T) {
	server, dir := testenv.NewRegistry(t), t.TempDir()
	push := func(tag string, img v1.Image) string {
		reference := server.Address + "/app:" + tag
		testenv.Must(t, remote.Write(testenv.Value(name.ParseReference(reference))(t), img))
		return reference
	}
	img := testenv.Value(mutate.Config(imageOf(t, "hello=needle"), v1.Config{Cmd: []string{"run"}}))(t)
	reference, layer := push("1", img), testenv.Value(img.Manifest())(t).Layers[0].Digest.String()
	store := testenv.Value(Open(t.TempDir(), registry.New(registry.Options{})))(t)

	// Whole and well formed, but not what the digest names.
	forged := testenv.Value(imageOf(t, "hello=noodle").Layers())(t)[0]
	server.Break(func(w http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, layer) {
			_, _ = io.Copy(w, testenv.Value(forged.Compressed())(t))
		}
		return strings.HasSuffix(r.URL.Path, layer)
	})
	if _, err := store.Disk(t.Context(), reference, diskSize, filepath.Join(dir, "0")); err == nil || errors.Is(err, ErrUnusable) {
		t.Fatalf("a forged layer: %v, want an error worth retrying", err)
	}

	var fetched atomic.Int32
	server.Break(func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, layer) {
			fetched.Add(1)
		}
		return false
	})
	var all sync.WaitGroup
	for n := range 4 {
		all.Go(func() {
			path := filepath.Join(dir, fmt.Sprint(n))
			config, err := store.Disk(t.Context(), reference, diskSize, path)
			disk, _ := os.ReadFile(path)
			if err != nil || config.Cmd[0] != "run" || len(disk) != diskSize || !bytes.Contains(disk, []byte("needle")) {
				t.Errorf("disk %d: %+v, %v", n, config, err)
			}
			_ = os.Truncate(path, 0) // No other disk may notice.
		})
	}
	if all.Wait(); fetched.Load() != 1 || len(testenv.Value(os.ReadDir(store.dir))(t)) != 1 {
		t.Errorf("the layer was fetched %d times, or work was left behind", fetched.Load())
	}

	img = imageOf(t, "big="+strings.Repeat("x", 3<<20))
	large, largeLayer := push("larger", img), testenv.Value(img.Manifest())(t).Layers[0].Digest.String()
	for range 2 {
		_, err := store.Disk(t.Context(), large, 2<<20, filepath.Join(dir, "refused"))
		testenv.Refused(t, err, "too large for a disk of 2 MiB", ErrUnusable.Error())
		server.Break(func(w http.ResponseWriter, r *http.Request) bool {
			return strings.HasSuffix(r.URL.Path, largeLayer) && testenv.Status(http.StatusTooManyRequests)(w, r)
		})
	}
	server.Break(nil)
	for says, reference := range map[string]string{
		"could not parse": "UPPER case",
		`"arm64"`:         push("arm", testenv.Value(mutate.ConfigFile(img, &v1.ConfigFile{Architecture: "arm64"}))(t)),
		"too large":       push("large", imageOf(t, "big="+strings.Repeat("x", 5000))),
	} {
		_, err := store.Disk(t.Context(), reference, 1000, filepath.Join(dir, "refused"))
		testenv.Refused(t, err, says, ErrUnusable.Error())
	}
}
