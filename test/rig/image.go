package rig

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"io"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/torpor/torpor/internal/lab/tools"
	"github.com/torpor/torpor/test/testenv"
)

// Registry is the lab's registry, and LabImage is the image of busybox that the lab puts there.
const (
	Registry = Hub + ":5000"
	LabImage = Registry + "/lab/token:1"
)

// File is an entry of an image's layer. Its mode is 0755 unless the header has one.
type File struct {
	tar.Header
	Content string
}

// Text returns a regular file.
func Text(path, content string) File { return File{tar.Header{Name: path}, content} }

// PushImage pushes the lab's image under another reference, with the config and one more layer.
func (r *Rig) PushImage(reference string, config v1.Config, files ...File) {
	r.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range files {
		file.Mode, file.Size = cmp.Or(file.Mode, 0o755), int64(len(file.Content))
		testenv.Must(r, w.WriteHeader(&file.Header))
		testenv.Value(io.WriteString(w, file.Content))(r)
	}
	testenv.Must(r, w.Close())
	layer := testenv.Value(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }))(r)
	img := testenv.Value(remote.Image(name.MustParseReference(LabImage)))(r)
	img = testenv.Value(mutate.Config(testenv.Value(mutate.AppendLayers(img, layer))(r), config))(r)
	testenv.Must(r, remote.Write(testenv.Value(name.ParseReference(reference))(r), img))
}

// PushSystem pushes a Debian system as an image with the config.
func (r *Rig) PushSystem(reference string, system tools.System, config v1.Config) {
	r.Helper()
	layer := testenv.Value(tarball.LayerFromFile(system.Archive(), tarball.WithCompressionLevel(gzip.NoCompression)))(r)
	img := testenv.Value(mutate.Config(testenv.Value(mutate.AppendLayers(empty.Image, layer))(r), config))(r)
	testenv.Must(r, remote.Write(testenv.Value(name.ParseReference(reference))(r), img))
}
