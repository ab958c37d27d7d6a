package idle

import (
	"os"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network"
)

// TapState says how far the node has taken a guest's place on its tap.
type TapState int

const (
	// Released means that the tap is the hypervisor's alone, if there is one.
	Released TapState = iota
	// Shared means that the node keeps the tap open and listens on it, while a hypervisor may still have it too.
	Shared
	// Held means that the node answers for the guest, and that the tap drops broadcasts, which must not wake it.
	Held
)

// Tap is the node's hold on the tap of a VM that sleeps. A tap loses its queue of packets when its
// last descriptor closes, so the node keeps one from before the pause until after the wake.
type Tap struct {
	Taps network.Taps
	// Wake is called, from any goroutine, for each packet that needs the guest.
	Wake func(by string)

	state TapState
	hold  network.Hold
}

// State returns how far the node has taken the guest's place.
func (t *Tap) State() TapState { return t.state }

// Share takes over a descriptor of the VM's tap. If that is nil, it opens the tap itself.
func (t *Tap) Share(r state.Record, descriptor *os.File) error {
	hold, err := t.Taps.Hold(r.NIC(), r.Machine.Address, descriptor, t.Wake)
	if err == nil {
		t.hold, t.state = hold, Shared
	}
	return networkError(err)
}

// Pad puts blank frames at the head of the queue, because QEMU reads one frame even while its guest is paused.
func (t *Tap) Pad() error { return networkError(t.hold.Pad()) }

// Filter has the tap drop broadcasts, once its hypervisor has ended.
func (t *Tap) Filter() error { return networkError(t.hold.Shut()) }

// MarkHeld records that the tap is ready for a wake.
func (t *Tap) MarkHeld() { t.state = Held }

// ForHypervisor returns a descriptor for the hypervisor that ends the sleep, or nil if the tap is Released.
func (t *Tap) ForHypervisor() (*os.File, error) {
	if t.state == Released {
		return nil, nil
	}
	descriptor, err := t.hold.Tap()
	return descriptor, networkError(err)
}

// Release leaves the tap to the hypervisor, if there is one.
func (t *Tap) Release() {
	if t.state != Released {
		_ = t.hold.Close() // That fails only if the tap is gone.
		t.hold, t.state = nil, Released
	}
}

func networkError(err error) error { return lifecycle.Because(lifecycle.Network, err) }
