package statedir

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"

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

func TestHostsWithDefaultsGetDifferentNamesAndKeepThem(t *testing.T) {
	dir := t.TempDir()
	first, second := testenv.Value(ReadOwner(dir, ""))(t), testenv.Value(ReadOwner(t.TempDir(), ""))(t)
	if name := first.Claimant(); name == second.Claimant() || len(validation.IsDNS1123Label(name)) > 0 {
		t.Errorf("the names are %q and %q", name, second.Claimant())
	}
	testenv.Must(t, first.Claim("cluster"))
	if name, settled, err := NodeName(dir, ""); name != first.Claimant() || !settled {
		t.Errorf("%q has become %q (%v)", first.Claimant(), name, err)
	}

	released := t.TempDir()
	testenv.Must(t, testenv.Value(ReadOwner(released, "cocoon-pool"))(t).Claim("cluster"))
	if name := testenv.Value(ReadOwner(released, ""))(t).Claimant(); name != "cocoon-pool" {
		t.Errorf("the node of an earlier default has become %q", name)
	}
}
