package machine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/lifecycle"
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

// vmName is that of the machine's worker. No pod can ask for that of a displaced machine.
func (r record) vmName() vmName {
	if r.Displaced {
		return vmName{r.Pod.Namespace, fmt.Sprintf("%s%searlier-%.8s", r.Name, qualifier, r.ID)}
	}
	return vmName{r.Pod.Namespace, r.Name}
}

func (r record) repository() string { return cmp.Or(r.Repository, r.Name) }

func (r *record) setRepository(repository string) {
	if r.Repository = repository; repository == r.Name {
		r.Repository = ""
	}
}

// qualified is a repository that no namespace of another name can come by.
func (n vmName) qualified() string {
	if long := n.name + qualifier + n.namespace; len(long) <= snapshot.MaxName {
		return long
	}
	return fmt.Sprintf("%s%s%.16x", shorten(n.name, snapshot.MaxName-34), qualifier, sha256.Sum256([]byte(n.namespace+"/"+n.name)))
}

// repositories lists those that a namespace's VM may have, in the order of preference.
// Not even a later namespace of the same name can come by the last.
func (n vmName) repositories(namespaceUID string) []string {
	own := vmName{fmt.Sprintf("%s%s%.4x", n.namespace, qualifier, sha256.Sum256([]byte(namespaceUID))), n.name}
	return []string{n.name, n.qualified(), own.qualified()}
}

func (r record) repositories() []string {
	return vmName{r.Pod.Namespace, r.Name}.repositories(r.Machine.NamespaceUID)
}

// nextRepository is for a machine whose repository has turned out to be another namespace's.
func (r record) nextRepository() (string, bool) {
	all := r.repositories()
	next := slices.Index(all, r.repository()) + 1
	return all[min(next, len(all)-1)], next < len(all)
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
		if other.namespace != w.namespace && other.record.repository() == w.name {
			return false
		}
	}
	return true
}

// reserveRepository makes the machine's repository its own before the first push, since a
// registry has no compare-and-swap. It writes its choice and then reads everyone else's, so
// of two VMs that want the same repository at once, at least one sees the other and moves on.
func (w *worker) reserveRepository(ctx context.Context, in Intent, s slot) error {
	r, next := w.record, s.Entry
	if r.Reserved && s.Repository == r.repository() {
		return nil
	}
	next.Repository = r.repository()
	if _, err := w.writeEntry(ctx, s, next); err != nil || r.Reserved {
		return err
	}
	leases, err := w.Cluster.ListLeases(ctx, LeaseFilter{Name: r.Name})
	if err != nil {
		return because(lifecycle.Cluster, err)
	}
	for _, lease := range leases {
		if lease.find(func(e Entry) bool { return e.reserves(r.repository()) && !e.Mentions(r.ID) }).exists() {
			return w.yieldRepository(in)
		}
	}
	r.Reserved = true
	return w.store(r)
}

// yieldRepository leaves the machine's repository to another namespace.
func (w *worker) yieldRepository(in Intent) error {
	r := w.record
	repository, more := r.nextRepository()
	if !more {
		return because(lifecycle.SnapshotConflict, fmt.Errorf("%s holds another namespace's VM, which is not overwritten", w.Remote.Reference(repository)))
	}
	r.setRepository(repository)
	r.Reserved, r.Snapshot = false, r.Snapshot.unpushed()
	if err := w.store(r); err != nil {
		return err
	}
	w.tellOfRepository(in.Pod)
	return errLookAgain
}

func (w *worker) tellOfRepository(pod Pod) {
	w.tell(pod, true, "NameShared", "the VM name %s is another namespace's in the registry, so this VM's snapshots go to %s, where cocoon-operator does not look for them",
		w.record.Name, w.Remote.Reference(w.record.repository()))
}
