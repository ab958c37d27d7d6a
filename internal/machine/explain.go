package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/idle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/snapshot"
)

// Listings and metrics have these states beside those of a pod.
const (
	// unclaimedState is that of a VM that waits for a replacement pod.
	unclaimedState = "unclaimed"
	// suspendedState takes the place of that in the metrics, if the VM's controller is to decide how long it stays.
	suspendedState = "suspended"
	// damagedState is that of a VM that has no usable record.
	damagedState = "damaged"
)

// Account tells an administrator how things stand with one pod's VM. Its JSON is a released format.
type Account struct {
	Name string `json:"name"`
	// Pod is the pod's namespace and name.
	Pod string `json:"pod"`
	UID string `json:"uid"`
	ID  string `json:"id,omitempty"`
	// State is a lifecycle state, or else unclaimed, damaged, unknown, completed or deleting.
	State   string    `json:"state"`
	Reason  string    `json:"reason,omitempty"`
	Awaited string    `json:"awaited,omitempty"`
	Since   time.Time `json:"since,omitzero"`
	Address string    `json:"address,omitempty"`

	Evidence []Fact         `json:"evidence,omitempty"`
	Timeline []events.Entry `json:"timeline,omitempty"`
}

// Fact is one line about a VM.
type Fact struct {
	Label string `json:"label"`
	Text  string `json:"text"`
}

// Accounts lists all VMs, without their evidence and timelines.
func (m *Manager) Accounts() []Account {
	all := []Account{}
	for _, v := range m.node.workers.views() {
		for _, pod := range v.pods {
			all = append(all, v.account(&pod))
		}
	}
	for id := range m.node.damaged.List() {
		if account, still := m.node.damagedAccount(id); still {
			account.Evidence = nil
			all = append(all, account)
		}
	}
	slices.SortFunc(all, func(a, b Account) int { return cmp.Or(cmp.Compare(a.Pod, b.Pod), a.Since.Compare(b.Since)) })
	return all
}

// Explain returns the whole account of one VM. It takes a pod's NAMESPACE/NAME or UID, or a VM's ID or
// its name on the node or in the registry.
func (m *Manager) Explain(which string) (Account, error) {
	if account, damaged := m.node.damagedAccount(which); damaged {
		return account, nil
	}
	v, pod, err := m.node.lookUp(which, true)
	if err != nil {
		return Account{}, err
	}
	account := v.account(pod)
	account.Evidence = v.evidence(pod)
	m.node.workers.withPod(pod.Pod.UID, func(b *mailbox) { account.Timeline = b.events.Timeline() })
	return account, nil
}

// lookUp finds a pod by any of the names that Explain takes. If mayGuess is true, it prefers a pod
// that exists to earlier pods of the same name.
func (n *node) lookUp(which string, mayGuess bool) (*view, *claimant, error) {
	type match struct {
		view *view
		pod  *claimant
	}
	var found, existing []match
	for _, v := range n.workers.views() {
		r := v.record
		namesVM := which != "" && (which == v.name.VM || which == r.ID || which == r.OtherRepository)
		for _, pod := range v.pods {
			namesPod := which == pod.Pod.Namespace+"/"+pod.Pod.Name
			if namesPod || which == pod.Pod.UID || namesVM && (r.Pod.UID == pod.Pod.UID || r.ID == "") {
				found = append(found, match{v, &pod})
			}
			if namesPod && !pod.Want.Leaving() {
				existing = append(existing, match{v, &pod})
			}
		}
	}
	if mayGuess && len(existing) == 1 {
		found = existing
	}
	switch len(found) {
	case 0:
		return nil, nil, fmt.Errorf("the node %s has no such VM: %.200q; `torpor vm ls` lists its VMs, and `kubectl get pod -o wide` shows a pod's node", n.Node, which)
	case 1:
		return found[0].view, found[0].pod, nil
	}
	var choices []string
	for _, one := range found {
		account := one.view.account(one.pod)
		choices = append(choices, fmt.Sprintf("%s (%s, %s)", account.UID, account.Name, account.State))
	}
	slices.Sort(choices)
	return nil, nil, fmt.Errorf("%.200q fits several; name one by its VM name or its pod's UID: %s", which, strings.Join(choices, ", "))
}

func (v *view) account(pod *claimant) Account {
	s := v.status(pod)
	a := Account{
		Name: v.name.VM, Pod: pod.Pod.Namespace + "/" + pod.Pod.Name, UID: pod.Pod.UID, ID: s.ID,
		State: string(s.State), Reason: string(s.Reason), Awaited: s.Message, Since: cmp.Or(pod.shown.pendingSince, pod.since),
	}
	if s.Address.IsValid() {
		a.Address = s.Address.String()
	}
	switch {
	case pod.Want == lifecycle.Unknown:
		a.State, a.Reason = "unknown", "AwaitingCluster"
		a.Awaited = "waiting to hear from the API server what the pod asks for; the VM is left as it is"
	case s.Withheld:
		a.State, a.Reason = "unknown", "Settling"
		a.Awaited = "waiting for the guest to answer"
	case s.Gone && s.ID != "" && s.State != "":
		a.State, a.Reason = unclaimedState, ""
		a.Awaited = cmp.Or(s.Message, "kept for a replacement pod")
		a.Since = cmp.Or(v.record.Left, pod.since)
	case s.Sleep.Asleep && s.State == lifecycle.Ready:
		a.Reason = cmp.Or(string(s.Sleep.Reason), "Asleep")
		a.Awaited = s.Sleep.Message
	case s.State == "" && s.Finished:
		a.State = "completed"
	case s.State == "":
		a.State = "deleting"
	}
	return a
}

func (n *node) damagedAccount(id string) (Account, bool) {
	damaged, is := n.damaged.Find(id)
	if !is {
		return Account{}, false
	}
	a := Account{Name: id, Pod: "-", ID: id, State: damagedState, Reason: "NoRecord", Since: damaged.Since}
	a.Awaited = lifecycle.Clean(fmt.Sprintf("%v; repair that, or give the VM up with `torpor vm rm --force %s`", damaged.Cause, id))
	for _, h := range n.damaged.Unadopted(id) {
		a.Evidence = append(a.Evidence, Fact{"Hypervisor", fmt.Sprintf("ran as process %d when the daemon started, and is left as it is", h.PID)})
	}
	return a, true
}

var (
	wantText = map[lifecycle.Want]string{
		lifecycle.Unknown: "not known yet", lifecycle.Run: "to run", lifecycle.Hibernate: "to hibernate",
		lifecycle.Keep: "to be kept, as its pod is going or gone", lifecycle.Release: "to leave the node once it is pushed", lifecycle.Delete: "to be deleted",
	}
	presenceText = map[lifecycle.Presence]string{
		lifecycle.Unseen: "not looked for yet", lifecycle.Absent: "none", lifecycle.Silent: "does not answer",
		lifecycle.Paused: "has paused the guest", lifecycle.Running: "runs the guest", lifecycle.Broken: "has a guest that cannot go on",
	}
)

// evidence lists what the pod's readiness rests on, in the order in which it comes about.
func (v *view) evidence(pod *claimant) (all []Fact) {
	add := func(label, text string) { all = append(all, Fact{label, lifecycle.Clean(text)}) }
	r, f, m := v.record, v.facts(pod), v.record.Machine
	add("Asked for", wantText[pod.Want])
	if doing := v.attempt.doing; doing.step != lifecycle.Idle && doing.Pod == pod.Pod {
		add("Under way", string(doing.step))
	}
	if p := f.Problem; p.Reason != "" {
		due := max(0, time.Until(v.attempt.retryAt)).Round(100 * time.Millisecond)
		add("Last error", fmt.Sprintf("%s while %s: %s; the next attempt is due in %s", p.Reason, p.Step, p.Message, due))
	}
	if !f.Owned {
		return all
	}
	add("Machine", fmt.Sprintf("%s, %s of memory and %s of disk, from %s", units.CPUs(m.Size.CPUs), units.Bytes(m.Size.MemoryBytes), units.Bytes(m.Size.DiskBytes), image.Redact(m.Image)))
	add("Files", fmt.Sprintf("%s, in %s", r.Stage, v.node.root.Dir(r.ID)))
	for _, d := range m.Disks {
		attached := slices.ContainsFunc(v.seen.volumes, func(s volumes.Status) bool { return serves(s, d) })
		add("Claim", fmt.Sprintf("%s, as the disk %s of %s, from the volume %s", d.Claim, d.Serial, units.Bytes(d.Bytes), d.Volume)+textIf(!attached, ", which is detached"))
	}
	add("Hypervisor", presenceText[f.VM]+textIf(f.VM > lifecycle.Absent, fmt.Sprintf(" (%s with %s)", m.Platform.Hypervisor, m.Platform.Accelerator)))
	if r.Stage == lifecycle.Saved {
		add("Snapshot", v.snapshotEvidence())
	}
	if f.MaySleep && (f.Asleep || v.run.monitor != nil) {
		add("Sleep", v.sleepEvidence(f, pod.Spec.SleepAfter))
	}
	if v.run.monitor == nil {
		return all
	}
	add("Address", addressEvidence(f, m.MAC)+textIf(f.Address.Problem != "", "; "+f.Address.Problem))
	add("Agent", agentEvidence(f)+textIf(f.Agent.Problem != "", ", and says: "+f.Agent.Problem))
	if !f.FullOS && f.Agent.Command != "" {
		add("Command", fmt.Sprintf("%s, after %d restarts", f.Agent.Command, r.Restarts+r.Reruns))
	}
	for _, c := range f.Others {
		add("Container", fmt.Sprintf("%s: %s, after %d restarts", c.Name, cmp.Or(string(c.Command), "not in the guest"), r.Container(c.Name).Restarts+int(c.Restarts))+textIf(c.Problem.Message != "", "; "+c.Problem.Message))
	}
	add("Probes", cmp.Or(textIf(!f.Health.Starting && !f.Health.Unready, "none fails"), f.Health.Problem, "have not passed yet"))
	return all
}

func textIf(holds bool, text string) string {
	if !holds {
		return ""
	}
	return text
}

func (v *view) snapshotEvidence() string {
	local := "on the node"
	if errors.Is(v.files.Err, snapshot.ErrAbsent) {
		local = "not on the node"
	} else if v.files.Err != nil {
		local = "unusable on the node (" + v.files.Err.Error() + ")"
	}
	if v.pushed {
		return local + ", and in the registry as " + v.record.Snapshot.Reference
	}
	return local + ", and not in a registry"
}

func (v *view) sleepEvidence(f lifecycle.Facts, after time.Duration) string {
	switch {
	case f.Asleep && f.TapHeld:
		alarm, by := idle.Alarm(v.record.Sleep)
		return fmt.Sprintf("asleep, and the node answers for %s", f.SleepAddress) + textIf(by != "", fmt.Sprintf("; it is woken at %s by %s", alarm.UTC().Format(time.RFC3339), by))
	case f.Asleep:
		return fmt.Sprintf("asleep, and nothing answers for %s yet", f.SleepAddress)
	default:
		return "awake" + textIf(after > 0, ", until it has been idle for "+after.String()) + textIf(v.idle.BusyWith != "", "; last kept so by "+v.idle.BusyWith)
	}
}

func addressEvidence(f lifecycle.Facts, mac string) string {
	switch address := f.Address.Address; {
	case f.Address.Confirmed:
		return fmt.Sprintf("the guest answers for %s from %s", address, mac)
	case address.IsValid():
		return fmt.Sprintf("%s is reserved for %s, and the guest does not answer ARP for it", address, mac)
	default:
		return "no lease is known for " + mac
	}
}

func agentEvidence(f lifecycle.Facts) string {
	switch {
	case f.Agent.Command != "":
		return "answers"
	case f.FullOS && !f.AgentDue:
		return "none, which a full-OS guest does not need"
	default:
		return "has not answered"
	}
}

// Describe says what kind of VM a snapshot holds. The text comes from the snapshot, and has not been cleaned.
func Describe(s snapshot.Snapshot) []Fact {
	m, err := state.MachineOf(s)
	if err != nil {
		return []Fact{{"Problem", err.Error()}}
	}
	if m.IsVolume() {
		return []Fact{{"Volume", units.Bytes(m.Size.DiskBytes)}}
	}
	owner := m.Namespace
	if m.Template {
		owner = "any; this is a published template"
	}
	return []Fact{
		{"Namespace", owner},
		{"Image", image.Redact(m.Image)},
		{"Image digest", m.Config.Digest},
		{"Size", fmt.Sprintf("%s, %s of memory, %s of disk", units.CPUs(m.Size.CPUs), units.Bytes(m.Size.MemoryBytes), units.Bytes(m.Size.DiskBytes))},
		{"Hypervisor", fmt.Sprintf("%s %s with %s, on %s", m.Platform.Hypervisor, m.Platform.Version, m.Platform.Accelerator, m.Platform.CPU)},
	}
}

// Summary is what a tenant is told of saved state beside its Lease. Its fields are zero where they are not known.
type Summary struct {
	Size   spec.Size
	Pushed time.Time
}

// Summarize describes an entry's state by this node's record of it, or else by the registry's snapshot.
func (m *Manager) Summarize(ctx context.Context, name spec.Name, e ownership.Entry) Summary {
	if w := m.node.workers.named(name); w != nil {
		if r := w.mailbox.view().record; r.ID == e.Machine {
			return Summary{r.Machine.Size, r.Pushed}
		}
	}
	if e.Repository == "" {
		return Summary{}
	}
	tag := ownership.LookUpTag(ctx, m.node.Remote, e.Repository)
	if !tag.Readable() || tag.Machine.Namespace != name.Namespace {
		return Summary{}
	}
	return Summary{tag.Machine.Size, tag.Created}
}
