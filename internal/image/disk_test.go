package image

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/torpor/torpor/test/testenv"
)

// someDisk returns a disk with a partition table's signature, random data, text and holes. Its size is
// not a round number.
func someDisk() []byte {
	disk := make([]byte, 9<<20+1024)
	_, _ = rand.NewChaCha8([32]byte{}).Read(disk[:100_000])
	copy(disk[510:], "\x55\xaa")
	copy(disk[5<<20:], bytes.Repeat([]byte("compressible "), 200_000))
	copy(disk[len(disk)-3:], "end")
	return disk
}

func asQcow2(t *testing.T, disk []byte, options ...string) []byte {
	testenv.Tools(t)
	from, to := filepath.Join(t.TempDir(), "raw"), filepath.Join(t.TempDir(), "qcow2")
	testenv.Must(t, os.WriteFile(from, disk, 0o600))
	if said, err := exec.CommandContext(t.Context(), "qemu-img", slices.Concat([]string{"convert", "-f", "raw", "-O", "qcow2"}, options, []string{from, to})...).CombinedOutput(); err != nil {
		t.Fatal(err, string(said))
	}
	return testenv.Value(os.ReadFile(to))(t)
}

// site is a web server that serves its current content, and counts the downloads.
type site struct {
	*httptest.Server
	content atomic.Pointer[[]byte]
	sent    atomic.Int32
}

func newSite(t *testing.T, content []byte) *site {
	s := &site{}
	s.content.Store(&content)
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tag := fmt.Sprintf(`"%x"`, sha256.Sum256(*s.content.Load()))
		w.Header().Set("ETag", tag)
		if r.Header.Get("If-None-Match") != tag {
			s.sent.Add(1)
		}
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(*s.content.Load()))
	}))
	t.Cleanup(s.Close)
	return s
}

func (r rig) wantDisk(request Request, want []byte) {
	r.t.Helper()
	config, dir, err := r.make(request)
	got, _ := os.ReadFile(dir + "/disk")
	if err != nil || config.Boot != Firmware || !bytes.Equal(got, slices.Concat(want, make([]byte, diskSize-len(want)))) {
		r.t.Errorf("%s: %+v, %v, or the disk differs", request.Reference, config, err)
	}
}

func TestADiskImageComesFromAURLOrAContainerDisk(t *testing.T) {
	r, disk := newRig(t), someDisk()
	for _, content := range [][]byte{
		disk, asQcow2(t, disk), asQcow2(t, disk, "-o", "compat=0.10"), asQcow2(t, disk, "-c"),
		asQcow2(t, disk, "-c", "-o", "compression_type=zstd,cluster_size=2M"), asQcow2(t, disk, "-o", "cluster_size=512"),
	} {
		r.wantDisk(Request{Reference: newSite(t, content).URL}, disk)
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		testenv.Must(t, w.WriteHeader(&tar.Header{Name: "disk/any name", Uid: 107, Mode: 0o440, Size: int64(len(content))}))
		testenv.Value(w.Write(content))(t)
		testenv.Must(t, w.Close())
		// KubeVirt's own disk images have this entrypoint.
		img := testenv.Value(mutate.Config(withLayer(t, empty.Image, archive.Bytes()), v1.Config{Entrypoint: []string{"no-entrypoint"}}))(t)
		r.wantDisk(Request{Reference: r.push("disk", img)}, disk)
	}
}

func TestAURLIsFetchedOnceUntilItChanges(t *testing.T) {
	r, disk := newRig(t), someDisk()
	s := newSite(t, disk)
	var all sync.WaitGroup
	for n := range 4 {
		all.Go(func() { r.wantDisk(Request{Reference: s.URL, Owner: fmt.Sprint(n)}, disk) })
	}
	all.Wait()
	if s.sent.Load() != 1 {
		t.Errorf("it was sent %d times", s.sent.Load())
	}
	pinned := fmt.Sprintf("%s/#sha256=%X", s.URL, sha256.Sum256(disk))
	r.wantDisk(Request{Reference: pinned}, disk)

	newer := slices.Concat(disk, []byte("more"))
	s.content.Store(&newer)
	r.wantDisk(Request{Reference: s.URL, Owner: "0", Pull: IfNotPresent}, disk)
	r.wantDisk(Request{Reference: s.URL, Owner: "0"}, newer)
	r.wantDisk(Request{Reference: pinned}, disk)
}

func TestABadDiskImageIsRefused(t *testing.T) {
	r, disk := newRig(t), someDisk()
	good := asQcow2(t, disk)
	edited := func(at int, content string) []byte {
		return slices.Concat(good[:at], []byte(content), good[at+len(content):])
	}
	secret := filepath.Join(t.TempDir(), "secret")
	testenv.Must(t, os.WriteFile(secret, disk, 0o600))
	for says, content := range map[string][]byte{
		"backing file":       asQcow2(t, disk, "-B", secret, "-F", "raw"),
		"external data file": asQcow2(t, disk, "-o", "data_file="+secret+".data"),
		"encryption":         edited(35, "\x02"),
		"tables are larger":  edited(36, "\xff\xff\xff\xff"),
		"at least 65536 MiB": edited(24, "\x00\x00\x00\x10\x00\x00\x00\x00"),
		"cut short":          good[:len(good)/2],
		"partition table":    []byte("<html>Please log in</html>"),
	} {
		_, _, err := r.make(Request{Reference: newSite(t, content).URL})
		testenv.Refused(t, err, says, ErrUnusable.Error())
	}
	_, _, err := r.make(Request{Reference: newSite(t, good).URL + "#sha256=00"})
	testenv.Refused(t, err, "has the checksum", ErrUnusable.Error())

	broken := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/gone" {
			w.WriteHeader(http.StatusNotFound)
		}
		w.Header().Set("Content-Length", fmt.Sprint(len(disk)))
		_, _ = w.Write(disk[:len(disk)/2])
	}))
	defer broken.Close()
	for path, says := range map[string]string{"/gone": "404", "/half": "unexpected EOF"} {
		_, _, err := r.make(Request{Reference: strings.Replace(broken.URL, "//", "//me:hunter2@", 1) + path + "?signature=hunter2"})
		testenv.Refused(t, err, says)
		if errors.Is(err, ErrUnusable) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%v is final, or has a secret", err)
		}
	}
	if left := testenv.Value(os.ReadDir(r.store.dir))(t); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}
