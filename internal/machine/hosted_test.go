package machine_test

import (
	"os"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

const hostedPath = "project/team/vms"

// hostedNodes returns two nodes that share a registry of the given model. A pod's pull secret is named after its account.
func hostedNodes(t *testing.T, model testenv.Model, layout snapshot.Layout) (hosted *testenv.Hosted, one, two *node) {
	t.Parallel()
	hosted = testenv.NewHosted(t, model)
	configure := func(c *machine.Config) {
		c.Remote = testenv.Value(snapshot.OpenRemote(hosted.Address+"/"+hostedPath, snapshot.Options{Layout: layout}))(t)
		c.PullSecret = func(_, account string) authn.Keychain { return hosted.Login(account) }
	}
	if !model.CreatesRepositories {
		hosted.Create(hostedPath)
	}
	return hosted, newNode(t, configure), newNode(t, configure)
}

func loggedInAs(account string) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Spec.PullSecrets = []string{account} }
}

var asRegistryOwner = loggedInAs(testenv.Owner)

func (n *node) hibernateAsOwner(uid string, state lifecycle.State, says string) {
	n.Helper()
	n.Set(pod(uid, lifecycle.Hibernate, asRegistryOwner))
	n.await(uid, state, says)
}

func TestAVMHibernatesWakesMovesAndIsDeletedInEachRegistry(t *testing.T) {
	for _, model := range testenv.Models {
		for _, layout := range []snapshot.Layout{snapshot.RepositoryPerVM, snapshot.SingleRepository} {
			if layout == snapshot.RepositoryPerVM && !model.CreatesRepositories {
				continue
			}
			t.Run(model.Name+"/"+string(layout), func(t *testing.T) {
				_, one, two := hostedNodes(t, model, layout)
				memory := one.run("a", asRegistryOwner)
				one.hibernateAsOwner("a", lifecycle.Hibernated, "")
				if one.run("a", asRegistryOwner) != memory {
					t.Fatal("the guest lost its memory in a wake")
				}
				testenv.Must(t, os.WriteFile(one.disk("a"), []byte("second"), 0o600))
				one.hibernateAsOwner("a", lifecycle.Hibernated, "")
				one.leave("a", lifecycle.Release, asRegistryOwner)

				if two.run("b", asRegistryOwner) != memory {
					t.Fatal("the guest lost its memory in a move")
				}
				two.wantDisk("b", []byte("second"))
				two.leave("b", lifecycle.Delete, asRegistryOwner)
				two.awaitEmpty()

				// The name is free again, and its tag can be used again.
				if two.run("c", asRegistryOwner) == memory {
					t.Fatal("the deleted VM is back")
				}
				two.hibernateAsOwner("c", lifecycle.Hibernated, "")
			})
		}
	}
}

func TestAPodThatARegistryRefusesDoesNotBootBlank(t *testing.T) {
	for _, model := range testenv.Models {
		t.Run(model.Name, func(t *testing.T) {
			_, one, two := hostedNodes(t, model, snapshot.SingleRepository)
			memory := one.run("a", asRegistryOwner)
			one.leave("a", lifecycle.Release, asRegistryOwner)
			two.Set(pod("b", lifecycle.Run, loggedInAs(testenv.Outsider)))
			two.until("b", "held up by the registry", func(s machine.Status, _ bool) bool { return s.Reason == lifecycle.Registry })
			if guests := two.host.Dirs(); len(guests) > 0 {
				t.Fatalf("%q started", guests)
			}
			if two.run("b", asRegistryOwner) != memory {
				t.Error("the guest lost its memory")
			}
		})
	}
}

func TestAHibernationNamesTheRepositoryThatIsMissing(t *testing.T) {
	hosted, one, _ := hostedNodes(t, testenv.ECR, snapshot.RepositoryPerVM)
	one.run("a", asRegistryOwner)
	one.hibernateAsOwner("a", lifecycle.Hibernating, "--registry-layout=single")
	hosted.Create(hostedPath + "/desk")
	one.await("a", lifecycle.Hibernated, "")
}

func TestASecondHibernationNamesImmutableTags(t *testing.T) {
	for _, model := range testenv.Models {
		if !model.HasImmutableTags() {
			continue
		}
		t.Run(model.Name, func(t *testing.T) {
			hosted, one, _ := hostedNodes(t, model, snapshot.SingleRepository)
			hosted.SetImmutable(true)
			memory := one.run("a", asRegistryOwner)
			one.hibernateAsOwner("a", lifecycle.Hibernated, "")
			one.run("a", asRegistryOwner)
			one.hibernateAsOwner("a", lifecycle.Hibernating, "turn off immutable tags")
			hosted.SetImmutable(false)
			one.await("a", lifecycle.Hibernated, "")
			if one.run("a", asRegistryOwner) != memory {
				t.Error("the guest lost its memory")
			}
		})
	}
}
