package machine_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/test/testenv"
)

func (n *node) damaged() (ids []string) {
	for _, a := range n.Accounts() {
		if a.State == "damaged" {
			ids = append(ids, a.ID)
		}
	}
	return ids
}

func TestADamagedRecordHoldsUpOnlyItsOwnVMUntilItIsRepaired(t *testing.T) {
	for says, damage := range map[string]func(good string) string{
		"newer release":  func(good string) string { return strings.Replace(good, `"version": 2`, `"version": 3`, 1) },
		"not valid JSON": func(good string) string { return good[:len(good)/2] },
		"known stage":    func(good string) string { return strings.Replace(good, `"live"`, `"dozing"`, 1) },
		"MAC":            func(good string) string { return strings.Replace(good, `"mac": "02`, `"mac": "ff`, 1) },
		"no such file":   func(string) string { return "" },
	} {
		onFakeClock(t, func(n *node) {
			memory, other := n.run("a"), n.run("b", named("other"))
			status, _ := n.Status("a")
			n.stop()
			path := n.data(status, "../record.json")
			good := string(testenv.Value(os.ReadFile(path))(n))
			testenv.Must(n, errors.Join(os.Remove(path), os.MkdirAll(filepath.Join(n.config.Dir, "junk", "data"), 0o700)))
			if text := damage(good); text != "" {
				testenv.Must(n, os.WriteFile(path, []byte(text), 0o600))
			}

			testenv.Must(n, n.start())
			if n.run("b", named("other")) != other {
				n.Error("the other guest lost its memory")
			}
			n.Set(pod("a", lifecycle.Run))
			n.await("a", lifecycle.Creating, says)
			time.Sleep(20 * time.Minute)
			n.wantMetric("torpor_vms", "damaged", 1)
			if len(n.host.Dirs()) != 2 || !slices.Equal(n.damaged(), []string{status.ID}) {
				n.Errorf("the hypervisors are %q, and the damaged VMs %q", n.host.Dirs(), n.damaged())
			}

			testenv.Must(n, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(good, "\n", "\r\n")), 0o600))
			n.resume("a", memory)
			if len(n.damaged()) > 0 {
				n.Error("it is still listed as damaged")
			}
		}, func(c *machine.Config) { c.ReviewEvery = time.Minute })
	}
}

func TestARecordThatRepeatsANameIsHeldUp(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		dir := n.data(n.hibernate("a"), "..")
		n.stop()
		twin := filepath.Join(n.config.Dir, "zz-twin")
		text := strings.ReplaceAll(string(testenv.Value(os.ReadFile(filepath.Join(dir, "record.json")))(n)), filepath.Base(dir), "zz-twin")
		testenv.Must(n, errors.Join(os.Mkdir(twin, 0o700), os.WriteFile(filepath.Join(twin, "record.json"), []byte(text), 0o600), n.start()))
		n.resume("a", memory)
		if a := testenv.Value(n.Explain("zz-twin"))(n); !strings.Contains(a.Awaited, "repeats") {
			n.Errorf("%+v", a)
		}
		_, err := n.Remove(n.Context(), "zz-twin", false)
		testenv.Refused(n, err, "only copy", "--force")
		testenv.Value(n.Remove(n.Context(), "zz-twin", true))(n)
		if _, err := os.Stat(twin); err == nil || len(n.damaged()) > 0 {
			n.Error("it is still there")
		}
	})
}

func TestAHypervisorWhoseDirectoryIsGoneIsListedAndEndsBeforeAnotherStarts(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		status, _ := n.Status("a")
		n.stop()
		n.asReleased()
		testenv.Must(n, errors.Join(os.Rename(n.data(status, ".."), filepath.Join(n.TempDir(), "away")), n.start()))
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Creating, "its hypervisor still runs")
		time.Sleep(20 * time.Minute)
		if _, leased := n.Lookup(n.macs[status.ID]); !leased || len(n.host.Dirs()) != 1 || len(n.damaged()) != 1 {
			n.Fatal("the guest has lost its address, has ended or is not listed")
		}

		if n.run("a", declaredLost) == memory || len(n.host.Dirs()) != 1 || len(n.damaged()) > 0 {
			n.Errorf("the hypervisors are %q", n.host.Dirs())
		}
		n.leave("a", lifecycle.Delete)
		n.awaitEmpty()
		time.Sleep(20 * time.Minute)
		n.awaitNoLease()
	}, func(c *machine.Config) { c.ReviewEvery = time.Minute })
}

func TestAHibernatedVMWithADamagedRecordComesBackFromTheRegistry(t *testing.T) {
	_, one, _ := twoNodes(t)
	memory := one.run("a")
	path := one.data(one.hibernate("a"), "../record.json")
	whole := testenv.Value(os.ReadFile(path))(t)
	one.awaitAnnounced()
	one.stop()
	testenv.Must(t, errors.Join(os.Truncate(path, 10), one.start()))
	one.resume("a", memory)

	// A repair that comes too late changes nothing.
	testenv.Must(t, os.WriteFile(path, whole, 0o600))
	one.restart()
	one.resume("a", memory)
}

func TestRemovingADamagedVMFreesItsName(t *testing.T) {
	_, one, _ := twoNodes(t)
	memory := one.run("a")
	status := one.hibernate("a")
	one.resume("a", memory)
	one.stop()
	testenv.Must(t, errors.Join(os.Truncate(one.data(status, "../record.json"), 10), one.start()))
	testenv.Value(one.Remove(t.Context(), status.ID, true))(t)
	if one.run("a") == memory || len(one.host.Dirs()) != 1 {
		t.Errorf("the removed VM is back, or the hypervisors are %q", one.host.Dirs())
	}
}

func TestLostDHCPLeasesAreRebuiltBeforeANewVMTakesAnAddress(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a")
		status, _ := n.Status("a")
		n.stop()
		testenv.Must(n, errors.Join(n.Retain(func(string) bool { return false }), n.start()))
		synctest.Wait()
		if address, _ := n.Lookup(n.macs[status.ID]); address != status.Address {
			n.Errorf("the guest has %s, and the table %s", status.Address, address)
		}
	})
}
