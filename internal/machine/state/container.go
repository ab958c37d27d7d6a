package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
)

// Container is what is stored of one container, so that its pod's status holds while no guest runs.
type Container struct {
	Name string `json:"name"`
	// Root names the image that the container's root was made from.
	Root guest.Origin `json:"root,omitzero"`
	// Restarts counts the restarts before the current boot, and Reruns those since.
	Restarts int `json:"restarts,omitempty"`
	Reruns   int `json:"reruns,omitempty"`
	// Started is when the latest run of this boot began. It is zero before the first.
	Started time.Time `json:"started,omitzero"`
	// ExitCode and Exit describe the last run that ended.
	ExitCode uint8      `json:"exitCode,omitempty"`
	Exit     guest.Exit `json:"exit,omitzero"`
	// Done is true if the container has ended for good.
	Done bool `json:"done,omitempty"`
	// Blocked says why the node could not give the container its first image or config.
	Blocked lifecycle.Reason `json:"blocked,omitempty"`
}

// Began reports whether the container's command has ever been started.
func (c Container) Began() bool { return !c.Started.IsZero() || !c.Exit.Ended.IsZero() }

// With returns the container with what an agent says of it.
func (c Container) With(said guest.ContainerStatus) Container {
	c.Root, c.Reruns, c.Started = cmp.Or(said.Root, c.Root), int(said.Restarts), said.Started
	c.Done = said.Command == guest.Exited
	if !said.Last.Ended.IsZero() {
		c.ExitCode, c.Exit = said.ExitCode, said.Last
	}
	return c
}

// Container returns what is stored of the named container. For the main one, that is in the record's own fields.
func (r Record) Container(name string) Container {
	if name == guest.Main {
		root := r.Machine.MainRoot
		if root.Reference == "" && r.Machine.Config.Digest != "" {
			root = guest.Origin{Reference: r.Machine.Image, Digest: r.Machine.Config.Digest}
		}
		return Container{Root: root, Restarts: r.Restarts, Reruns: r.Reruns, Started: r.Started, ExitCode: r.ExitCode, Exit: r.Exit, Done: r.Done}
	}
	if n := slices.IndexFunc(r.Machine.Containers, func(c Container) bool { return c.Name == name }); n >= 0 {
		return r.Machine.Containers[n]
	}
	return Container{Name: name}
}

// SetMain stores the main container.
func (r *Record) SetMain(c Container) {
	r.Restarts, r.Reruns, r.Started = c.Restarts, c.Reruns, c.Started
	r.ExitCode, r.Exit, r.Done = c.ExitCode, c.Exit, c.Done
}

// ChangeOthers applies change to every container but the main one. It leaves copies of the machine as they are.
func (m *Machine) ChangeOthers(change func(*Container)) {
	m.Containers = slices.Clone(m.Containers)
	for n := range m.Containers {
		change(&m.Containers[n])
	}
}

// ForgetRestarts drops the counts that were true only of the machine's last pod.
func (m *Machine) ForgetRestarts() { m.ChangeOthers(func(c *Container) { c.Restarts = 0 }) }

// DoneContainers names the containers that have ended for good.
func (r Record) DoneContainers() (names []string) {
	for _, c := range append([]Container{r.Container(guest.Main)}, r.Machine.Containers...) {
		if c.Done {
			names = append(names, c.Name)
		}
	}
	return names
}
