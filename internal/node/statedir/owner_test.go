package statedir

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestAStateDirectoryChangesHandsOnlyWithoutVMs(t *testing.T) {
	const cluster = "5b1f6c0e-8a44-4d0b-9c57-2f3e1d7a9b10"
	dir, fixture := t.TempDir(), string(testenv.Value(os.ReadFile("testdata/v1/node.json"))(t))
	put := func(text string) { testenv.Must(t, os.WriteFile(filepath.Join(dir, ownerFile), []byte(text), 0o600)) }
	start := func(name, cluster string) error {
		o, err := ReadOwner(dir, name)
		if err != nil {
			return err
		} else if o.Host != "K3LQ7ZP2VXN5TB4RW6YHD2MCJA" {
			t.Errorf("the host is %q", o.Host)
		}
		return o.Claim(cluster)
	}
	vm := filepath.Join(dir, "vms", "one")
	testenv.Must(t, os.MkdirAll(vm, 0o700))

	put(strings.Replace(fixture, `"version": 1`, `"version": 2`, 1))
	testenv.Refused(t, start("host-7", cluster), ownerFile, "newer release")
	put(fixture)
	testenv.Refused(t, start("host-8", cluster), "--node-name", `"host-7"`)
	testenv.Refused(t, start("host-7", "other"), "--kubeconfig", "another cluster")
	testenv.Must(t, start("host-7", cluster))

	put(fixture[:len(fixture)/2])
	rebuilt := testenv.Value(ReadOwner(dir, "host-7"))(t)
	testenv.Must(t, rebuilt.Claim(cluster))
	_, err := ReadOwner(dir, "host-8")
	testenv.Refused(t, err, `"host-7"`)
	put(fixture)

	testenv.Must(t, os.Remove(vm))
	testenv.Must(t, start("host-8", "other"))
	testenv.Must(t, os.Mkdir(vm, 0o700))
	testenv.Refused(t, start("host-7", cluster), `"host-8"`)
}
