package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
)

// ErrNoPrevious means that the container has not been restarted.
var ErrNoPrevious = errors.New("the command has no previous run")

const (
	// wakeTimeout is how long a session waits for a sleeping guest that cannot be woken.
	wakeTimeout = time.Minute
	// logPatience is how long a reader of the log waits for the last output of a run that has ended.
	logPatience = 2 * time.Second
)

var wakePoll = backoff.Policy{First: 5 * time.Millisecond, Max: 25 * time.Millisecond}

// viewOfUsed returns the view of a pod whose own VM has run, and otherwise says why there is none.
func (n *node) viewOfUsed(uid string) (*view, error) {
	v, pod := n.workers.viewOf(uid)
	if pod == nil || v.record.Pod.UID != uid || !v.record.Used() {
		return v, v.notRunning(pod)
	}
	return v, nil
}

func (v *view) notRunning(pod *claimant) error {
	var report lifecycle.Report
	if pod != nil {
		report = v.report(pod)
	}
	switch {
	case report.State == lifecycle.Hibernated, report.State == lifecycle.Hibernating:
		return fmt.Errorf("the pod's VM is %s; wake it first, by removing the pod's hibernate annotation", report.State)
	case report.Message != "":
		return fmt.Errorf("the pod's VM is not running: %s", report.Message)
	default:
		return errors.New("the pod's VM is not running")
	}
}

// Guest returns the pod's running guest, or says why there is none. It does not wake a sleeping one.
func (m *Manager) Guest(uid string) (monitor.Guest, error) {
	v, err := m.node.viewOfUsed(uid)
	if err != nil {
		return monitor.Guest{}, err
	}
	if v.run.monitor == nil {
		return monitor.Guest{}, v.notRunning(v.owningPod())
	}
	return v.run.monitor.Guest(), nil
}

// Enter is Guest for a session. It wakes a guest that sleeps, and keeps it awake until leave is called.
func (m *Manager) Enter(ctx context.Context, uid string) (g monitor.Guest, leave func(), err error) {
	leave, err = m.node.keepAwake(ctx, uid)
	if err != nil {
		return g, nil, err
	}
	g, err = m.Guest(uid)
	if err != nil {
		leave()
	}
	return g, leave, err
}

// keepAwake returns once the pod's guest is neither asleep, nor falling asleep or waking.
func (n *node) keepAwake(ctx context.Context, uid string) (leave func(), err error) {
	n.workers.withPod(uid, func(b *mailbox) {
		if b.view().record.Pod.UID == uid {
			leave = b.openSession()
		}
	})
	if leave == nil {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, wakeTimeout)
	defer cancel()
	var problem lifecycle.Problem
	err = wakePoll.Until(ctx, func() (bool, error) {
		v, pod := n.workers.viewOf(uid)
		if pod == nil {
			return true, nil
		}
		f := v.facts(pod)
		problem = f.Problem
		waking := f.JustWoken && !f.Answered() && pod.Want != lifecycle.Unknown
		return !f.Asleep && f.Doing != lifecycle.FallAsleep && !waking || problem.Reason.Permanent(), nil
	})
	if err != nil {
		leave()
		return nil, fmt.Errorf("the pod's VM sleeps, and has not woken: %s", lifecycle.Clean(cmp.Or(problem.Message, err.Error())))
	}
	return leave, nil
}

// Logs returns a function that writes the output of a container's current run, or of the previous
// one. If follow is true, that goes on until the run ends, through any hibernation.
func (m *Manager) Logs(uid, container string, previous, follow bool, q podlog.Query) (func(context.Context, io.Writer) error, error) {
	v, err := m.node.viewOfUsed(uid)
	if err != nil {
		return nil, err
	}
	run, over := v.currentRun(container)
	// As on a kubelet, a run that waits for its restart is both the current and the previous one.
	if previous && v.guest.Agent.Container(container).Command != guest.BackingOff {
		run--
	}
	if run < 0 {
		return nil, ErrNoPrevious
	}
	// The output that the guest has already announced is waited for, so that a log which is read after its container has ended is whole.
	patience := time.Now().Add(logPatience)
	q.Follow = func() bool {
		now, _ := m.node.workers.viewOf(uid)
		current, overNow := now.currentRun(container)
		behind := now.guest.LogBehind(container) && now.record.Stage == lifecycle.Live
		more := behind && time.Now().Before(patience) && now.guest.Agent.Container(container).Command != guest.Running
		if follow && !previous && !over {
			more = current == run && !overNow || behind
		}
		return more && now.name == v.name && now.record.Pod.UID == uid
	}
	dir := m.node.root.Dir(v.record.ID).Logs(container)
	return func(ctx context.Context, to io.Writer) error { return podlog.Read(ctx, dir, run, q, to) }, nil
}

// currentRun returns the number of a container's current run, and whether the node has all of its output.
func (v *view) currentRun(container string) (number int, over bool) {
	c := v.guest.Apply(v.record).Container(container)
	ended := c.Done || v.guest.Agent.Container(container).Command == guest.BackingOff
	return c.Restarts + c.Reruns, v.record.Stage == lifecycle.Finished || ended && !v.guest.LogBehind(container)
}

// Console returns a function that joins a VM's serial port, whatever is known of its pod. That wakes a guest that sleeps.
func (m *Manager) Console(which string) (func(ctx context.Context, in io.Reader, out io.Writer) error, error) {
	n := m.node
	v, pod, err := n.lookUp(which, true)
	if err != nil {
		return nil, err
	}
	if v.record.Pod != pod.Pod || !v.record.Used() {
		return nil, v.notRunning(pod)
	}
	return func(ctx context.Context, in io.Reader, out io.Writer) error {
		leave, err := n.keepAwake(ctx, pod.Pod.UID)
		if err != nil {
			return err
		}
		defer leave()
		return monitor.JoinConsole(ctx, n.Driver(v.record.Machine.Platform.Hypervisor), n.root.Dir(v.record.ID), in, out)
	}, nil
}
