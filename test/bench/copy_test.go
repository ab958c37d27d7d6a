package bench

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// BenchmarkCopy compares kubectl cp with the guest's TCP rate. It also sends the same archive through the guest's tar over TCP,
// which is what the copy would cost if the node's part were as cheap as the network.
func BenchmarkCopy(b *testing.B) {
	const size = 64 * rig.MiB
	r := rig.New(b)
	g := r.Create("copier", "node-1", rig.WithShell("512Mi"))
	var content, archive bytes.Buffer
	newCorpus(r).take(size, func(file []byte) { content.Write(file) })
	w, path := tar.NewWriter(&archive), filepath.Join(r.ScratchDir(), "file")
	testenv.Must(b, w.WriteHeader(&tar.Header{Name: "file", Mode: 0o600, Size: size}))
	testenv.Value(w.Write(content.Bytes()))(b)
	testenv.Must(b, w.Close())
	testenv.Must(b, os.WriteFile(path, content.Bytes(), 0o600))

	send := func(w io.Writer) { testenv.Value(w.Write(archive.Bytes()))(b) }
	for _, way := range []struct {
		name              string
		cp, tcp, tarByTCP func()
	}{
		{
			"to", func() { g.MustKubectl("cp", path, "copier:/ram/file") },
			func() { g.Shell("cat >/dev/null", send) }, func() { g.Shell("tar x -C /ram", send) },
		},
		{
			"from", func() { g.MustKubectl("cp", "copier:/ram/file", path) },
			func() { g.Shell("cat /ram/file", nil) }, func() { g.Shell("tar c -C /ram file", nil) },
		},
	} {
		var cp, tcp, tarByTCP samples
		for range rounds {
			cp = append(cp, size/rig.MiB/timed(way.cp))
			tcp = append(tcp, size/rig.MiB/timed(way.tcp))
			tarByTCP = append(tarByTCP, size/rig.MiB/timed(way.tarByTCP))
		}
		reportTarget(r, cp.median() >= tcp.median()/4, "kubectl cp %s a guest: %v MiB/s, TCP %v MiB/s, tar over TCP %v MiB/s: %.0f%% of TCP, of 25",
			way.name, cp, tcp, tarByTCP, 100*cp.median()/tcp.median())
	}
	if !bytes.Equal(testenv.Value(os.ReadFile(path))(b), content.Bytes()) {
		b.Error("the file has changed on its way")
	}
}
