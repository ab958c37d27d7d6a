package vmtest

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/vm"
)

// serve acts as an agent whose command runs until it is stopped. It returns when the node disconnects.
func (g *fakeGuest) serve(conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	say := func(change func(*guest.Status)) {
		var status guest.Status
		err := g.do("Agent", func() error {
			change(&g.agent)
			status = g.agent
			return nil
		})
		if err != nil {
			return
		}
		status.Version, status.BootID = guest.Version, g.bootID
		if status.Command == "" {
			status.Command = guest.Running
		}
		if g.isOld() {
			status.Version, status.Others = 2, nil
		}
		_ = guest.Send(conn, status)
	}
	calls := guest.NewMux(ctx, conn, func(s *guest.Stream) {
		defer s.Close()
		var answer guest.Answer
		call, _ := guest.ReceiveValue[guest.Call](s, guest.MaxRequest, nil)
		var program string
		if call.Exec != nil {
			program = g.start(call.Exec.Args)
		}
		switch {
		case (call.Clock != nil || call.Sleep) && g.isOld():
			answer.Problem = "the guest's agent is too old for this"
		case call.Clock != nil || !call.Time.IsZero():
			err := g.do("Agent", func() error {
				answer.Time = g.adjustClock(call)
				return nil
			})
			if err != nil {
				<-s.Context().Done()
			}
		case call.Sleep:
			_ = g.do("Agent", func() error {
				if answer.Sleep = g.host.sleepTerms; time.Until(answer.Sleep.WakeAt) < 0 {
					answer.Sleep.WakeAt, answer.Sleep.Passed = time.Time{}, answer.Sleep.WakeAt
				}
				return nil
			})
		case call.Flush != nil, call.Grow != nil:
		case call.Supply != nil:
			say(func(status *guest.Status) { g.configure(status, *call.Supply) })
		case call.Image != nil:
			_ = guest.SendValue(s, answer)
			if _, err := io.Copy(io.Discard, &guest.Reader{Stream: s}); err == nil {
				say(func(status *guest.Status) { g.startContainer(status, call.Container, call.Image.Origin) })
			}
		case program == "env", program == "true" && g.do("True", func() error { return nil }) == nil:
			// The first answer says that the program has started, and the second that it has exited.
			_ = guest.SendValue(s, answer)
		case program == "sleep 5":
			_ = guest.SendValue(s, answer)
			select {
			case <-time.After(5 * time.Second):
			case <-ctx.Done():
			}
		case call.Stop == nil:
			answer.Problem = "a fake guest runs no programs"
		case g.do("Terminate", func() error { return nil }) != nil:
		case call.Stop.Final:
			say(func(status *guest.Status) {
				status.Command = guest.Exited
				changeOthers(status, func(c *guest.ContainerStatus) { c.Command = guest.Exited })
			})
		default:
			say(func(status *guest.Status) { status.Restarts = call.Stop.Run + 1 })
		}
		_ = guest.SendValue(s, answer)
	})
	for lines := bufio.NewReader(conn); ; {
		request, err := guest.Receive[guest.Request](lines, guest.MaxRequest, calls, nil)
		if err != nil {
			return
		}
		if state, _ := g.State(ctx); state == vm.Running {
			say(func(status *guest.Status) {
				status.Seq = request.Seq
				if request.Setup != nil {
					status.MachineID = cmp.Or(request.Setup.Identity.MachineID, status.MachineID)
					g.adjustClock(guest.Call{Time: request.Setup.Time})
				}
			})
		}
	}
}

func (g *fakeGuest) isOld() bool { return g.do("Version", func() error { return nil }) != nil }

// start records an Exec call, and returns its command line without any leading `env -i` and variables.
func (g *fakeGuest) start(args []string) string {
	g.host.mu.Lock()
	defer g.host.mu.Unlock()
	g.host.programs = append(g.host.programs, args)
	if len(args) > 2 && args[0] == "env" && args[1] == "-i" {
		args = slices.DeleteFunc(slices.Clone(args[2:]), func(arg string) bool { return strings.Contains(arg, "=") })
	}
	return strings.Join(args, " ")
}

// adjustClock applies a Time or a Clock call, and returns the guest's time. The caller must hold the
// Fake's lock.
func (g *fakeGuest) adjustClock(call guest.Call) time.Time {
	if call.Clock != nil {
		g.behind -= call.Clock.Shift
	} else {
		g.behind = time.Since(call.Time)
	}
	return time.Now().Add(-g.behind)
}

// configure makes the further containers those of a pod config. A new one waits for its root.
func (g *fakeGuest) configure(status *guest.Status, config guest.PodConfig) {
	var others []guest.ContainerStatus
	for _, wanted := range config.Others {
		c := status.Container(wanted.Name)
		c.Command = cmp.Or(c.Command, guest.Starting)
		c.Needs = needOf(c, wanted)
		others = append(others, c)
	}
	if config.Image == "" {
		status.Root = guest.Origin{}
	}
	status.Needs = needOf(status.ContainerStatus, config.Container)
	if len(others) > 0 || config.Image != "" {
		status.Started = cmp.Or(status.Started, time.Now())
	}
	g.config, status.Supplied, status.Others = config, config.Stamp, others
}

func needOf(c guest.ContainerStatus, wanted guest.Container) guest.ImageUse {
	if c.Command == guest.Exited || c.Root.Reference == wanted.Image {
		return guest.ImageUse{}
	}
	return wanted.Root()
}

// startContainer runs a container that has got its root. An init container succeeds at once.
func (g *fakeGuest) startContainer(status *guest.Status, name string, root guest.Origin) {
	if name == guest.Main {
		status.Root, status.Needs = root, guest.ImageUse{}
	}
	ends := slices.ContainsFunc(g.config.Others, func(c guest.Container) bool { return c.Name == name && c.Role == guest.Init })
	changeOthers(status, func(c *guest.ContainerStatus) {
		if c.Name != name {
			return
		}
		c.Root, c.Needs, c.Command, c.Started = root, guest.ImageUse{}, guest.Running, time.Now()
		if ends {
			c.Command, c.Last = guest.Exited, guest.Exit{Started: c.Started, Ended: c.Started}
		}
	})
}

// changeOthers leaves the statuses that have been sent or saved as they are.
func changeOthers(status *guest.Status, change func(*guest.ContainerStatus)) {
	status.Others = slices.Clone(status.Others)
	for n := range status.Others {
		change(&status.Others[n])
	}
}
