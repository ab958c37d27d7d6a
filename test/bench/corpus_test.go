package bench

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// maxCorpusFile keeps one large program from being all of a sample.
const maxCorpusFile = 16 * rig.MiB

// corpus hands out this machine's programs, libraries and sources as realistic data. No content comes twice, because that
// would favour a store that keeps each page once.
type corpus struct {
	*rig.Rig
	paths []string
	seen  map[[sha256.Size]byte]bool
}

func newCorpus(r *rig.Rig) *corpus {
	c := &corpus{Rig: r, seen: map[[sha256.Size]byte]bool{}}
	roots := append([]string{string(testenv.Tools(r))}, strings.Fields(r.Run("go", "env", "GOROOT", "GOMODCACHE"))...)
	for _, root := range append(roots, "/usr") {
		_ = filepath.WalkDir(root+"/", func(path string, entry fs.DirEntry, err error) error {
			// Small files are left out, because an emulated guest is slow to create each one.
			if info, _ := os.Lstat(path); err == nil && entry.Type().IsRegular() && info != nil && info.Size() >= 32<<10 {
				c.paths = append(c.paths, path)
			}
			return nil
		})
	}
	// Shuffling gives each sample files of every kind.
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(c.paths), func(a, b int) { c.paths[a], c.paths[b] = c.paths[b], c.paths[a] })
	return c
}

// take calls use with the contents of unused files, whose sizes add up to size.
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

// writeUnique writes data that compresses like real files, and in which no two pages are equal.
func (c *corpus) writeUnique(path string, offset, size int64) {
	var sample []byte
	c.take(256*rig.MiB, func(content []byte) { sample = append(sample, content...) })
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

// fillMemory replaces a directory in the guest's memory with files that it has not seen.
func fillMemory(g *rig.Guest, dir string, files *corpus, size int) {
	g.Shell(fmt.Sprintf("rm -rf /ram/%[1]s && mkdir /ram/%[1]s && tar x -C /ram/%[1]s", dir), func(w io.Writer) {
		archive, n := tar.NewWriter(w), 0
		files.take(size, func(content []byte) {
			n++
			testenv.Must(g, archive.WriteHeader(&tar.Header{Name: fmt.Sprint(n), Mode: 0o600, Size: int64(len(content))}))
			testenv.Value(archive.Write(content))(g)
		})
		testenv.Must(g, archive.Close())
	})
}
