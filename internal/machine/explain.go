package machine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// Account says how things stand with one pod's VM, for people. Its JSON is a promise.
type Account struct {
	Name string `json:"name"`
	// Pod is its namespace and name.
	Pod string `json:"pod"`
	UID string `json:"uid"`
	ID  string `json:"id,omitempty"`
	// State is a lifecycle state, or else unclaimed, damaged, unknown, completed or deleting.
	State   string    `json:"state"`
	Reason  string    `json:"reason,omitempty"`
	Awaited string    `json:"awaited,omitempty"`
	Since   time.Time `json:"since,omitzero"`
	Address string    `json:"address,omitempty"`

	Evidence []Fact   `json:"evidence,omitempty"`
	Timeline []Moment `json:"timeline,omitempty"`
}

// Accounts leaves out evidence and timelines.
func (m *Manager) Accounts() []Account {
	m.mu.Lock()
	all := make([]Account, 0, len(m.byPod))
	for uid, w := range m.byPod {
		all = append(all, w.account(w.find(uid)))
	}
	for id := range m.damaged {
		a, _ := m.damagedAccount(id)
		a.Evidence = nil
		all = append(all, a)
	}
	m.mu.Unlock()
	slices.SortFunc(all, func(a, b Account) int { return cmp.Or(cmp.Compare(a.Pod, b.Pod), a.Since.Compare(b.Since)) })
	return all
}

// Explain takes a pod as NAMESPACE/NAME or by its UID, or a VM's id or its name here or in the registry.
func (m *Manager) Explain(which string) (Account, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a, is := m.damagedAccount(which); is {
		return a, nil
	}
	w, pod, err := m.named(which, true)
	if err != nil {
		return Account{}, err
	}
	a := w.account(pod)
	a.Evidence, a.Timeline = w.evidence(pod), slices.Clone(w.timeline)
	return a, nil
}

// named needs the lock. If it may guess, it prefers a pod that is there to its namesakes that have gone.
func (m *Manager) named(which string, mayGuess bool) (*worker, *claimant, error) {
	var found, staying []string
	for uid, w := range m.byPod {
		pod := w.find(uid)
		byPod := which == pod.Pod.Namespace+"/"+pod.Pod.Name
		if byVM := w.record.Pod.UID == uid || w.record.ID == ""; byPod || which == uid || byVM && which != "" && (which == w.name || which == w.record.ID || which == w.record.Repository) {
			if found = append(found, uid); byPod && !pod.Want.Leaving() {
				staying = append(staying, uid)
			}
		}
	}
	if mayGuess && len(staying) == 1 {
		found = staying
	}
	switch slices.Sort(found); len(found) {
	case 0:
		return nil, nil, fmt.Errorf("the node has no such VM: %.200q; name a pod as NAMESPACE/POD, or see `torpor vm ls`", which)
	case 1:
		return m.byPod[found[0]], m.byPod[found[0]].find(found[0]), nil
	default:
		var choices []string
		for _, uid := range found {
			a := m.byPod[uid].account(m.byPod[uid].find(uid))
			choices = append(choices, fmt.Sprintf("%s (%s, %s)", uid, a.Name, a.State))
		}
		return nil, nil, fmt.Errorf("%.200q fits several; name one by its VM name or its pod's UID: %s", which, strings.Join(choices, ", "))
	}
}

func (w *worker) account(pod *claimant) Account {
	s := w.status(pod)
	a := Account{
		Name: w.name, Pod: pod.Pod.Namespace + "/" + pod.Pod.Name, UID: pod.Pod.UID, ID: s.ID,
		State: string(s.State), Reason: string(s.Reason), Awaited: s.Message, Since: cmp.Or(pod.restless, pod.since),
	}
	if s.Address.IsValid() {
		a.Address = s.Address.String()
	}
	switch {
	case pod.Want == lifecycle.Unknown:
		a.State, a.Reason, a.Awaited = "unknown", "AwaitingCluster", "waiting to hear from the API server what the pod asks for; the VM is left as it is"
	case s.Withheld:
		a.State, a.Reason, a.Awaited = "unknown", "Settling", "waiting for the guest to answer"
	case s.Gone && s.ID != "" && s.State != "":
		a.State, a.Reason, a.Awaited, a.Since = unclaimed, "", cmp.Or(s.Message, "kept for a successor"), cmp.Or(w.record.Left, pod.since)
	case s.Sleep.Asleep && s.State == lifecycle.Ready:
		a.Reason, a.Awaited = cmp.Or(string(s.Sleep.Reason), "Asleep"), s.Sleep.Message
	case s.State == "" && s.Finished:
		a.State = "completed"
	case s.State == "":
		a.State = "deleting"
	}
	return a
}

// evidence lists what readiness rests on, in the order in which it comes about.
func (w *worker) evidence(pod *claimant) (all []Fact) {
	add := func(label, format string, args ...any) {
		all = append(all, Fact{label, lifecycle.Clean(fmt.Sprintf(format, args...))})
	}
	r, f := w.record, w.facts(pod)
	add("Asked for", "%s", map[lifecycle.Want]string{
		lifecycle.Unknown: "not known yet", lifecycle.Run: "to run", lifecycle.Hibernate: "to hibernate",
		lifecycle.Keep: "to be kept, as its pod is going or gone", lifecycle.Release: "to leave the node once it is pushed", lifecycle.Delete: "to be deleted",
	}[pod.Want])
	if w.doing.step != lifecycle.Idle && w.doing.Pod == pod.Pod {
		add("Under way", "%s", w.doing.step)
	}
	if p := f.Problem; p.Reason != "" {
		add("Last error", "%s while %s: %s; the next attempt is due in %s", p.Reason, p.Step, p.Message, max(0, time.Until(w.retryAt)).Round(100*time.Millisecond))
	}
	if !f.Owned {
		return all
	}
	m := r.Machine
	add("Machine", "%d CPUs, %s of memory and %s of disk, from %s", m.Size.CPUs, Bytes(m.Size.MemoryBytes), Bytes(m.Size.DiskBytes), image.Redact(m.Image))
	add("Files", "%s, in %s", r.Stage, w.path())
	add("Hypervisor", "%s", map[lifecycle.Presence]string{
		lifecycle.Unseen: "not looked for yet", lifecycle.Absent: "none", lifecycle.Silent: "does not answer",
		lifecycle.Paused: "has paused the guest", lifecycle.Running: "runs the guest", lifecycle.Broken: "has a guest that cannot go on",
	}[f.VM]+when(f.VM > lifecycle.Absent, " (%s with %s)", m.Platform.Hypervisor, m.Platform.Accelerator))
	if r.Stage == lifecycle.Saved {
		add("Snapshot", "%s", w.snapshotEvidence())
	}
	if f.MaySleep && (f.Asleep || w.watch != nil) {
		add("Sleep", "%s", cmp.Or(
			when(f.Asleep && f.Held, "asleep, and the node answers for %s", f.Kept),
			when(f.Asleep, "asleep, and nothing answers for %s yet", f.Kept),
			"awake"+when(pod.Spec.SleepAfter > 0, ", until it has been idle for %s", pod.Spec.SleepAfter)+when(w.busyWith != "", "; last kept so by %s", w.busyWith)))
	}
	if w.watch == nil {
		return all
	}
	add("Address", "%s", cmp.Or(
		when(f.Address.Confirmed, "the guest answers for %s from %s", f.Address.Address, m.MAC),
		when(f.Address.Address.IsValid(), "%s is reserved for %s, and the guest does not answer ARP for it", f.Address.Address, m.MAC),
		"no lease is known for "+m.MAC)+when(f.Address.Problem != "", "; %s", f.Address.Problem))
	add("Agent", "%s", cmp.Or(when(f.Agent.Command != "", "answers"), when(f.System && !f.AgentDue, "none, which a system does not need"), "has not answered")+
		when(f.Agent.Problem != "", ", and says: %s", f.Agent.Problem))
	if !f.System && f.Agent.Command != "" {
		add("Command", "%s, after %d restarts", f.Agent.Command, r.Restarts+r.Reruns)
	}
	add("Probes", "%s", cmp.Or(when(!f.Health.Starting && !f.Health.Unready, "none fails"), f.Health.Problem, "have not passed yet"))
	return all
}

// when is empty unless what it says holds.
func when(holds bool, format string, args ...any) string {
	if !holds {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

func (w *worker) snapshotEvidence() string {
	local := "on the node"
	if errors.Is(w.localErr, snapshot.ErrAbsent) {
		local = "not on the node"
	} else if w.localErr != nil {
		local = "unusable on the node (" + w.localErr.Error() + ")"
	}
	if w.pushed() {
		return local + ", and in the registry as " + w.record.Snapshot.Reference
	}
	return local + ", and not in a registry"
}
