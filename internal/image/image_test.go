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
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/test/testenv"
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
		img = withLayer(t, img, archive.Bytes())
	}
	return img
}

func withLayer(t *testing.T, img v1.Image, archive []byte) v1.Image {
	layer := testenv.Value(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }))(t)
	return testenv.Value(mutate.AppendLayers(img, layer))(t)
}

// rig is a store and a registry.
type rig struct {
	*testenv.Registry
	t     *testing.T
	store *Store
}

func newRig(t *testing.T) rig {
	return rig{testenv.NewRegistry(t), t, testenv.Value(Open(t.TempDir(), registry.New(registry.Options{})))(t)}
}

func (r rig) push(tag string, img v1.Image) string {
	reference := r.Address + "/app:" + tag
	testenv.Must(r.t, remote.Write(testenv.Value(name.ParseReference(reference))(r.t), img))
	return reference
}

// make makes a VM's files from the request, and returns their directory.
func (r rig) make(request Request) (Config, string, error) {
	dir := r.t.TempDir()
	request.Size, request.Disk, request.Kernel, request.Initramfs = diskSize, dir+"/disk", dir+"/kernel", dir+"/initramfs"
	config, err := r.store.Make(r.t.Context(), request)
	return config, dir, err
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
	server, dir := newRig(t), t.TempDir()
	push, store := server.push, server.store
	img := testenv.Value(mutate.Config(imageOf(t, "hello=needle"), v1.Config{Cmd: []string{"run"}}))(t)
	reference, layer := push("1", img), testenv.Value(img.Manifest())(t).Layers[0].Digest.String()

	// This layer is well formed, but does not match the digest.
	forged := testenv.Value(imageOf(t, "hello=noodle").Layers())(t)[0]
	server.Break(func(w http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, layer) {
			_, _ = io.Copy(w, testenv.Value(forged.Compressed())(t))
		}
		return strings.HasSuffix(r.URL.Path, layer)
	})
	if _, err := store.Make(t.Context(), Request{Reference: reference, Size: diskSize, Disk: filepath.Join(dir, "0")}); err == nil || errors.Is(err, ErrUnusable) {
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
			path, size := filepath.Join(dir, fmt.Sprint(n)), int64(diskSize<<(n%2))
			config, err := store.Make(t.Context(), Request{Reference: reference, Owner: fmt.Sprint(n), Size: size, Disk: path})
			disk, _ := os.ReadFile(path)
			if err != nil || config.Cmd[0] != "run" || int64(len(disk)) != size || !bytes.Contains(disk, []byte("needle")) {
				t.Errorf("disk %d: %+v, %v", n, config, err)
			}
			// Truncating one disk must not affect the others.
			_ = os.Truncate(path, 0)
		})
	}
	all.Wait()
	if fetched.Load() != 1 || len(testenv.Value(filepath.Glob(store.dir+"/[^n]*"))(t)) != 1 {
		t.Errorf("the layer was fetched %d times, or work was left behind", fetched.Load())
	}

	img = imageOf(t, "big="+strings.Repeat("x", 3<<20))
	large, largeLayer := push("larger", img), testenv.Value(img.Manifest())(t).Layers[0].Digest.String()
	for range 2 {
		_, err := store.Make(t.Context(), Request{Reference: large, Size: 2 << 20, Disk: filepath.Join(dir, "refused")})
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
		_, err := store.Make(t.Context(), Request{Reference: reference, Size: 1000, Disk: filepath.Join(dir, "refused")})
		testenv.Refused(t, err, says, ErrUnusable.Error())
	}
}

func TestThePullPolicyDecidesWhoIsAsked(t *testing.T) {
	r := newRig(t)
	reference := r.push("1", imageOf(t, "a=1"))
	digestOf := func(owner string, pull Pull) (string, error) {
		config, _, err := r.make(Request{Reference: reference, Owner: owner, Pull: pull})
		return config.Digest, err
	}
	_, err := digestOf("team", Never)
	testenv.Refused(t, err, "imagePullPolicy is Never")
	first := testenv.Value(digestOf("team", IfNotPresent))(t)

	r.push("1", imageOf(t, "a=2"))
	r.Break(testenv.Status(http.StatusForbidden))
	for _, pull := range []Pull{IfNotPresent, Never} {
		if got := testenv.Value(digestOf("team", pull))(t); got != first {
			t.Errorf("%s gives %s", pull, got)
		}
		if _, err := digestOf("strangers", pull); err == nil {
			t.Errorf("with %s, an image that one namespace fetched is another's too", pull)
		}
	}
	r.Break(nil)
	if testenv.Value(digestOf("team", Always))(t) == first {
		t.Error("Always does not follow the tag")
	}
}

func TestAnImageBootsItsOwnKernelOnlyIfItIsASystem(t *testing.T) {
	r := newRig(t)
	const system = "usr/sbin/init=i sbin->usr/sbin boot/vmlinuz-6=k boot/initrd.img-6=r vmlinuz->/boot/vmlinuz-6"
	for name, c := range map[string]struct {
		files      string
		entrypoint []string
		request    Request
		want       Boot
		refusal    string
	}{
		"a system":                    {files: system, want: Kernel},
		"one that starts init":        {files: system, entrypoint: []string{"/sbin/init"}, want: Kernel},
		"one with a program":          {files: system, entrypoint: []string{"/app"}},
		"a pod with a command":        {files: system, request: Request{HasCommand: true}},
		"a container by annotation":   {files: system, request: Request{Boot: Container}},
		"a system by annotation":      {files: system, entrypoint: []string{"/app"}, request: Request{Boot: Kernel}, want: Kernel},
		"no initramfs":                {files: "sbin/init=i boot/vmlinuz-6=k"},
		"a kernel of the host":        {files: "sbin/init=i boot/vmlinuz->/proc/self/exe boot/initrd.img=r", request: Request{Boot: Kernel}, refusal: "lacks"},
		"firmware without a disk":     {files: system, request: Request{Boot: Firmware}, refusal: "firmware boots a disk image"},
		"a disk that is no such file": {files: "disk/notes=text", refusal: "partition table"},
	} {
		c.request.Reference = r.push("1", testenv.Value(mutate.Config(imageOf(t, c.files), v1.Config{Entrypoint: c.entrypoint}))(t))
		config, dir, err := r.make(c.request)
		kernel, _ := os.ReadFile(dir + "/kernel")
		initramfs, _ := os.ReadFile(dir + "/initramfs")
		if c.refusal != "" {
			testenv.Refused(t, err, c.refusal, ErrUnusable.Error())
		} else if err != nil || config.Boot != c.want || (string(kernel)+string(initramfs) == "kr") != (c.want == Kernel) {
			t.Errorf("%s: %+v, %v", name, config, err)
		}
	}
}

func TestWhatAFileIsSurvivesOnTheDisk(t *testing.T) {
	// Only the host's real root has the Debian system, and can create such files.
	testenv.Debian(t)
	attributes := func(pairs ...string) map[string]string {
		records := map[string]string{}
		for pair := range slices.Chunk(pairs, 2) {
			records["SCHILY.xattr."+pair[0]] = pair[1]
		}
		return records
	}
	rawSockets := "\x01\x00\x00\x02\x00\x20" + strings.Repeat("\x00", 14)
	img := empty.Image
	for _, headers := range [][]tar.Header{{
		{Name: "home/", Typeflag: tar.TypeDir, Mode: 0o755, PAXRecords: attributes("user.lower", "gone")},
		{Name: "ping", Mode: 0o4750, Uid: 1000, Gid: 70000, PAXRecords: attributes("security.capability", rawSockets, "user.note", "kept", "com.apple.x", "y")},
		{Name: "ping6", Typeflag: tar.TypeLink, Linkname: "ping"},
		{Name: "tty", Typeflag: tar.TypeChar, Mode: 0o620, Devmajor: 4, Devminor: 9},
		{Name: "sda", Typeflag: tar.TypeBlock, Mode: 0o660, Devmajor: 8},
		{Name: "pipe", Typeflag: tar.TypeFifo, Mode: 0o600},
		{Name: "link", Typeflag: tar.TypeSymlink, Linkname: "/ping", Uid: 7, PAXRecords: attributes("trusted.mark", "on")},
		{Name: "deleted"},
	}, {
		{Name: "home/", Typeflag: tar.TypeDir, Mode: 0o2770, Uid: 5, PAXRecords: attributes("user.upper", "there")},
		{Name: ".wh.deleted"},
	}} {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, header := range headers {
			testenv.Must(t, w.WriteHeader(&header))
		}
		testenv.Must(t, w.Close())
		img = withLayer(t, img, archive.Bytes())
	}
	r := newRig(t)
	_, dir, err := r.make(Request{Reference: r.push("1", img)})
	testenv.Must(t, err)
	for file, wants := range map[string][]string{
		"ping6":   {"Type: regular Mode: 04750", "User: 1000 Group: 70000", "Links: 2", "security.capability (20) = 01 00 00 02 00 20", `user.note (4) = "kept"`},
		"home":    {"Type: directory Mode: 02770", "User: 5", "user.upper"},
		"tty":     {"Type: character special Mode: 0620", "number: 04:09"},
		"sda":     {"Type: block special", "number: 08:00"},
		"pipe":    {"Type: FIFO"},
		"link":    {"Type: symlink", "User: 7", `dest: "/ping"`, "trusted.mark"},
		"deleted": {"File not found"},
	} {
		said := testenv.Value(exec.CommandContext(t.Context(), "debugfs", "-R", "stat /"+file, dir+"/disk").CombinedOutput())(t)
		for _, want := range wants {
			if got := strings.Join(strings.Fields(string(said)), " "); !strings.Contains(got, want) || strings.Contains(got, "user.lower") {
				t.Errorf("%s lacks %q: %s", file, want, got)
			}
		}
	}
}

func TestAManifestAloneGetsNoOneAnImage(t *testing.T) {
	r, img := newRig(t), imageOf(t, "private=1")
	_, _, err := r.make(Request{Reference: r.push("1", img)})
	testenv.Must(t, err)

	other, layer := newRig(t), testenv.Value(img.Manifest())(t).Layers[0].Digest.String()
	reference := other.push("1", img)
	other.Break(func(w http.ResponseWriter, request *http.Request) bool {
		return strings.HasSuffix(request.URL.Path, layer) && testenv.Status(http.StatusNotFound)(w, request)
	})
	for _, reference := range []string{reference, newSite(t, testenv.Value(img.RawManifest())(t)).URL} {
		if _, _, err := r.make(Request{Reference: reference}); err == nil {
			t.Errorf("%s gives the image", reference)
		}
	}
}

func TestAnImageCannotFillTheNode(t *testing.T) {
	var deep []string
	for n := range 40 {
		deep = append(deep, fmt.Sprint(n, strings.Repeat("/a", 50), "="))
	}
	testenv.Refused(t, unpack(t.Context(), imageOf(t, strings.Join(deep, " ")), filepath.Join(t.TempDir(), "root"), 1<<20), "too large")

	r, dir := newRig(t), testenv.SmallDisk(t, 64<<20)
	r.store = testenv.Value(Open(dir, registry.New(registry.Options{})))(t)
	_, _, err := r.make(Request{Reference: r.push("old", imageOf(t, "a=1"))})
	testenv.Must(t, err)
	for _, entry := range testenv.Value(os.ReadDir(dir))(t) {
		testenv.Must(t, os.Chtimes(filepath.Join(dir, entry.Name()), time.Time{}, time.Now().Add(-time.Hour)))
	}
	_, _, err = r.make(Request{Reference: r.push("huge", imageOf(t, "a="+strings.Repeat("x", 70<<20)))})
	testenv.Refused(t, err, "nearly full")
	if errors.Is(err, ErrUnusable) || len(testenv.Value(os.ReadDir(dir))(t)) > 0 {
		t.Errorf("%v is final, or an unused image still takes space", err)
	}
}
