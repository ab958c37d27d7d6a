package e2e

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// keyOf returns the ID of the key with which the guest's snapshot in the registry is encrypted, or "none".
func keyOf(g *rig.Guest) string {
	var listed []struct{ Registry struct{ Key string } }
	said := testenv.Value(exec.CommandContext(g.Ctx, "torpor", "snapshot", "ls", g.VMName(), "-o", "json", "--state-dir="+g.ScratchDir()).Output())(g)
	testenv.Must(g, json.Unmarshal(said, &listed))
	return cmp.Or(listed[0].Registry.Key, "none")
}

// blobsWith counts the registry's blobs that have the text, as they are or in a zstd frame that begins anywhere in them.
// It leaves out those that it has seen.
func blobsWith(r *rig.Rig, text string, seen map[string]bool) (count int) {
	decoder := testenv.Value(zstd.NewReader(nil))(r)
	defer decoder.Close()
	testenv.Must(r, filepath.WalkDir(filepath.Join(string(r.Lab), "registry/data/docker/registry/v2/blobs"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || seen[path] {
			return err
		}
		if seen[path] = true; text == "" {
			return nil
		}
		blob, magic := testenv.Value(os.ReadFile(path))(r), []byte{0x28, 0xb5, 0x2f, 0xfd}
		found := bytes.Contains(blob, []byte(text))
		for rest := blob; !found && bytes.Contains(rest, magic); rest = rest[len(magic):] {
			rest = rest[max(bytes.Index(rest, magic), 0):]
			plain, _ := decoder.DecodeAll(rest, nil) // What follows a frame is no frame.
			found = bytes.Contains(plain, []byte(text))
		}
		if found {
			count++
		}
		return nil
	}))
	return count
}

func TestIncidentOfLostKeysAndWhatTheRegistrySees(t *testing.T) {
	r := rig.New(t)
	first, second := r.ClusterKeys(), strings.Repeat("ab", 32)+"\n"
	r.Cleanup(func() {
		r.SetClusterKeys(first)
		// The nodes would remember the other key.
		for _, node := range rig.Nodes {
			testenv.Must(t, os.RemoveAll(filepath.Join(r.Lab.StateDir(node), "credentials", "snapshot-keys")))
			r.AwaitKeys(node, first)
		}
	})
	marker, seen := rand.Text(), map[string]bool{}
	blobsWith(r, "", seen)
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	g := r.Create("marked", "node-1", quick)
	storeText(g, marker)
	g.Hibernate()
	testenv.Must(t, rig.Same("the blobs with the marker", blobsWith(r, marker, seen), 0))
	firstID := keyOf(g)

	// The Secret is lost. No new key is made, and another node wakes the VM with its copy.
	r.AwaitKeys("node-2", first)
	r.MustKubectl("delete", "secret", rig.KeysSecret, "--namespace=torpor-vms")
	if said := r.Run("torpor", "kubeconfig", "newcomer"); !strings.Contains(said, "no new key is made") {
		t.Errorf("torpor kubeconfig says:\n%s", said[:min(len(said), 200)])
	}
	r.WantRefusal("not found", "get", "secret", rig.KeysSecret, "--namespace=torpor-vms")
	g.Remove()
	g = r.Create("marked", "node-2", quick)
	wantStored(g, marker)

	// Someone makes the Secret anew, with another key. The node still opens what has the first.
	g.Hibernate()
	g.Remove()
	r.SetClusterKeys(second)
	r.AwaitKeys("node-1", second)
	g = r.Create("marked", "node-1", quick)
	wantStored(g, marker)
	g.Hibernate()
	if now := keyOf(g); now == firstID || now == "none" || firstID == "none" {
		t.Errorf("the key was %s, and is %s", firstID, now)
	}
	testenv.Must(t, rig.Same("the blobs with the marker", blobsWith(r, marker, seen), 0))

	// With encryption turned off, the same search finds the marker.
	r.SetClusterKeys(fmt.Sprint("unencrypted\n", second, first))
	r.AwaitKeys("node-1", "unencrypted")
	g.Wake()
	g.Await("ready", "")
	g.Hibernate()
	if blobsWith(r, marker, seen) == 0 {
		t.Error("the search does not find the marker in an unencrypted snapshot")
	}
}
