package machine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/torpor/torpor/snapshot"
)

// qualifier stands between a VM's name and its namespace, and in no name that a pod gives.
const qualifier = "__"

// CheckName says why a pod cannot give its VM this name.
func CheckName(name string) error {
	if strings.Contains(name, qualifier) {
		return fmt.Errorf("%.160q has %q, which only the node puts in names", name, qualifier)
	}
	return snapshot.CheckName(name)
}

// vmName is what a pod calls its VM. The same name in another namespace is another VM.
type vmName struct{ namespace, name string }

func (r record) vmName() vmName { return vmName{r.Pod.Namespace, r.Name} }

func (r record) repository() string { return cmp.Or(r.Repository, r.Name) }

// qualified is a repository that no other namespace can come by.
func (n vmName) qualified() string {
	if long := n.name + qualifier + n.namespace; len(long) <= snapshot.MaxName {
		return long
	}
	return fmt.Sprintf("%s%s%.16x", shorten(n.name, snapshot.MaxName-34), qualifier, sha256.Sum256([]byte(n.namespace+"/"+n.name)))
}

func shorten(name string, most int) string {
	return strings.TrimRight(name[:min(len(name), most)], "-._")
}

// entitled reports whether the VM may have the repository of its plain name, as far
// as the node knows. One that cocoon-operator would give to another namespace is not for the taking.
func (w *worker) entitled() bool {
	if strings.HasPrefix(w.name, "vk-") && !strings.HasPrefix(w.name, "vk-"+w.namespace+"-") {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, other := range w.byName {
		if other != w && other.record.repository() == w.name {
			return false
		}
	}
	return true
}

func (w *worker) isOthers(s snapshot.Snapshot) bool {
	machine, err := identityOf(s)
	return err == nil && machine.Namespace != w.namespace
}

// locate returns the snapshot that the registry has for this namespace under the
// VM's name, and sets the record's repository to where it is or would go.
func (w *worker) locate(ctx context.Context, r *record, in Intent) (plain snapshot.Stored, plainErr error) {
	remote := w.remote(in, nil)
	var looking sync.WaitGroup
	looking.Go(func() { plain, plainErr = remote.Lookup(ctx, w.name, "") })
	own, ownErr := remote.Lookup(ctx, w.qualified(), "")
	switch looking.Wait(); {
	case !errors.Is(ownErr, snapshot.ErrAbsent) && (own.ID != "" || plainErr == nil || errors.Is(plainErr, snapshot.ErrAbsent)),
		plainErr == nil && w.isOthers(plain.Snapshot):
		r.Repository = w.qualified()
		return own, ownErr
	case plainErr == nil:
		r.Repository = ""
	}
	return plain, plainErr
}

func (w *worker) tellOfRepository(pod Pod) {
	w.tell(pod, true, "NameShared", "the VM name %s is another namespace's in the registry, so this VM's snapshots go to %s, where cocoon-operator does not look for them",
		w.name, w.Remote.Reference(w.qualified()))
}
