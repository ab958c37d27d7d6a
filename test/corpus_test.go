package test

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/test/testenv"
)

const (
	mib = 1 << 20
	gib = 1 << 30
	// maxCorpusFile keeps one large program from being all of a sample.
	maxCorpusFile = 16 * mib
)

// corpus hands out this machine's own programs, libraries and sources. No content
// comes twice, which would flatter a store that keeps each page once.
type corpus struct {
	*rig
	paths []string
	seen  map[[sha256.Size]byte]bool
}

func (r *rig) corpus() *corpus {
	c := &corpus{rig: r, seen: map[[sha256.Size]byte]bool{}}
	roots := append([]string{string(testenv.Tools(r))}, strings.Fields(r.run("go", "env", "GOROOT", "GOMODCACHE"))...)
	for _, root := range append(roots, "/usr") {
		_ = filepath.WalkDir(root+"/", func(path string, entry fs.DirEntry, err error) error {
			// An emulated guest takes long over each file.
			if info, _ := os.Lstat(path); err == nil && entry.Type().IsRegular() && info != nil && info.Size() >= 32<<10 {
				c.paths = append(c.paths, path)
			}
			return nil
		})
	}
	// Each sample gets files from everywhere.
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(c.paths), func(a, b int) { c.paths[a], c.paths[b] = c.paths[b], c.paths[a] })
	return c
}

// take yields files of the given size in all.
func (c *corpus) take(size int, use func(content []byte)) {
	for ; size > 0; c.paths = c.paths[1:] {
		if len(c.paths) == 0 {
			c.Fatal("this machine has too few files to fill a guest with")
		}
		f, err := os.Open(c.paths[0])
		if err != nil {
			continue
		}
		content, _ := io.ReadAll(io.LimitReader(f, int64(min(size, maxCorpusFile))))
		_ = f.Close()
		if sum := sha256.Sum256(content); !c.seen[sum] {
			c.seen[sum], size = true, size-len(content)
			use(content)
		}
	}
}

// scribble writes data that compresses as files do and has no page twice.
func (c *corpus) scribble(path string, offset, size int64) {
	var sample []byte
	c.take(256*mib, func(content []byte) { sample = append(sample, content...) })
	f := testenv.Value(os.OpenFile(path, os.O_WRONLY, 0))(c)
	defer f.Close()
	for end := offset + size; offset < end; offset += int64(len(sample)) {
		for at := 0; at < len(sample); at += 4096 {
			binary.LittleEndian.PutUint64(sample[at:], uint64(offset)+uint64(at))
		}
		testenv.Value(f.WriteAt(sample[:min(int64(len(sample)), end-offset)], offset))(c)
	}
	testenv.Must(c, f.Sync())
}

// withShell has the guest run the line that it is sent on port 81, with the rest of
// the stream as its input. Its files in /ram are in memory alone.
func withShell(memory string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources = corev1.ResourceRequirements{
			Requests: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("128Mi")},
			Limits:   corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(memory)},
		}
		script(`mkdir -p /ram && mount -t tmpfs -o size=90% ram /ram
			nc -ll -p 81 -e sh -c 'read -r line; eval "$line" 2>&1; echo "exit $?"' &
			exec serve-token`)(pod)
	}
}

// shell returns the output of a command that must succeed.
func (g *guest) shell(line string, input func(io.Writer)) string {
	g.Helper()
	g.page()
	conn := testenv.Value(new(net.Dialer).DialContext(g.ctx, "tcp", g.pod.Status.PodIP+":81"))(g).(*net.TCPConn)
	defer conn.Close()
	testenv.Value(fmt.Fprintln(conn, line))(g)
	if input != nil {
		input(conn)
	}
	testenv.Must(g, conn.CloseWrite())
	said, ok := strings.CutSuffix(string(testenv.Value(io.ReadAll(conn))(g)), "exit 0\n")
	if !ok {
		g.Fatalf("%s: %s", line, said)
	}
	return said
}

// fill replaces a directory in the guest's memory with files that it has not seen.
func (g *guest) fill(dir string, files *corpus, size int) {
	g.shell(fmt.Sprintf("rm -rf /ram/%[1]s && mkdir /ram/%[1]s && tar x -C /ram/%[1]s", dir), func(w io.Writer) {
		archive, n := tar.NewWriter(w), 0
		files.take(size, func(content []byte) {
			n++
			testenv.Must(g, archive.WriteHeader(&tar.Header{Name: fmt.Sprint(n), Mode: 0o600, Size: int64(len(content))}))
			testenv.Value(archive.Write(content))(g)
		})
		testenv.Must(g, archive.Close())
	})
}
