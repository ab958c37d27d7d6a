package lifecycle

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/guest"
)

func containerIn(name string, role guest.Role, state guest.CommandState, code uint8) Container {
	c := Container{ContainerStatus: guest.ContainerStatus{Name: name, Command: state, ExitCode: code}, Role: role}
	c.Began, c.Done = state != guest.Starting && state != "", state == guest.Exited
	c.Released = role == guest.Init && c.Done && code == 0 || role == guest.Sidecar && state == guest.Running
	return c
}

func TestContainersReadAsOnAKubelet(t *testing.T) {
	live := Report{State: Creating, Reason: "of the pod", Live: true, Serving: true, Address: netip.MustParseAddr("10.0.0.2")}
	running := live
	running.Running = true
	waits, unheard := containerIn(guest.Main, guest.Ordinary, guest.Starting, 0), containerIn(guest.Main, guest.Ordinary, "", 0)
	unpulled := unheard
	unpulled.Problem.Reason = ImagePullBackOff
	for want, c := range map[string]struct {
		pod        Report
		containers []Container
	}{
		"done+ready running PodInitializing": {live, []Container{containerIn("a", guest.Init, guest.Exited, 0), containerIn("b", guest.Init, guest.Running, 0), waits}},
		"CrashLoopBackOff PodInitializing":   {live, []Container{containerIn("a", guest.Init, guest.BackingOff, 1), waits}},
		"done PodInitializing":               {Report{Finished: true}, []Container{containerIn("a", guest.Init, guest.Exited, 1), unheard}},
		"running+ready ContainerCreating":    {live, []Container{containerIn("a", guest.Sidecar, guest.Running, 0), waits}},
		"running+ready done running": {running, []Container{
			containerIn(guest.Main, guest.Ordinary, guest.Running, 0), containerIn("b", guest.Ordinary, guest.Exited, 0), containerIn("e", guest.Ephemeral, guest.Running, 0),
		}},
		"PodInitializing ImagePullBackOff":   {Report{State: Creating, Reason: ImagePull}, []Container{containerIn("a", guest.Init, "", 0), unpulled}},
		"ImagePullBackOff ContainerCreating": {Report{State: Creating, Reason: ImagePull}, []Container{unpulled, containerIn("b", guest.Ordinary, "", 0)}},
		"InvalidPod InvalidPod":              {Report{State: Failed, Reason: InvalidPod}, []Container{unheard, containerIn("b", guest.Ordinary, "", 0)}},
		"of the pod":                         {live, []Container{waits}},
	} {
		var got []string
		for _, r := range RenderContainers(c.pod, c.containers) {
			text := string(r.Reason)
			for word, holds := range map[string]bool{"done": r.Done, "running": r.Running} {
				if holds {
					text += word
				}
			}
			if r.Ready {
				text += "+ready"
			}
			got = append(got, text)
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%q, want %q", got, want)
		}
	}
}

func TestOnlyInitAndOrdinaryContainersDecideAPodsExitCode(t *testing.T) {
	exited := func(role guest.Role, code uint8) Container { return containerIn("c", role, guest.Exited, code) }
	got := fmt.Sprint(
		ExitCodeOf([]Container{exited(guest.Sidecar, 143), exited(guest.Ordinary, 0), exited(guest.Ephemeral, 1)}),
		ExitCodeOf([]Container{exited(guest.Ordinary, 0), exited(guest.Ordinary, 3)}),
		ExitCodeOf([]Container{exited(guest.Init, 4), containerIn("c", guest.Ordinary, guest.Starting, 0)}))
	if got != "0 3 4" {
		t.Error(got)
	}
}
