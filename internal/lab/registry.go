package lab

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// tokenScript keeps its token in a tmpfs, so only the guest's memory holds it. As process 1, it gets SIGTERM only because it has a handler.
const tokenScript = `#!/bin/sh
set -e
trap 'exit 143' TERM
mkdir -p /dev/shm/www
tr -d '\n-' </proc/sys/kernel/random/uuid >/dev/shm/www/index.html
httpd -f -p 80 -h /dev/shm/www &
wait $!
`

func (in *Inside) startRegistry(ctx context.Context) error {
	line, env, err := in.plan.Tools.Registry(in.path("registry"), registryAddress)
	if err != nil {
		return err
	}
	registry, err := in.start("registry", env, line...)
	if err != nil {
		return err
	}
	img, err := tokenImage(ctx, in.plan.Tools.Busybox())
	if err != nil {
		return fmt.Errorf("build the lab's image: %w", err)
	}
	if err := registry.await(ctx, answers("http://"+registryAddress+"/v2/")); err != nil {
		return err
	}
	return remote.Write(name.MustParseReference(imageReference), img, remote.WithContext(ctx))
}

func tokenImage(ctx context.Context, busybox string) (v1.Image, error) {
	program, err := os.ReadFile(busybox)
	if err != nil {
		return nil, err
	}
	list := exec.CommandContext(ctx, busybox, "--list")
	list.Args[0] = "busybox"
	applets, err := list.Output()
	if err != nil {
		return nil, err
	}

	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	add := func(header tar.Header, content string) {
		header.Size = int64(len(content))
		err = errors.Join(err, w.WriteHeader(&header))
		_, writeErr := w.Write([]byte(content))
		err = errors.Join(err, writeErr)
	}
	add(tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}, "")
	add(tar.Header{Name: "etc/passwd", Mode: 0o644}, "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
	add(tar.Header{Name: "bin/busybox", Mode: 0o755}, string(program))
	add(tar.Header{Name: "bin/serve-token", Mode: 0o755}, tokenScript)
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			add(tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}, "")
		}
	}
	if err := errors.Join(err, w.Close()); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil })
	if err != nil {
		return nil, err
	}
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: "amd64", RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Cmd: []string{"/bin/serve-token"}, ExposedPorts: map[string]struct{}{"80/tcp": {}}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(img, layer)
}
