package machine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
)

// SeedPath is where a system's pod mounts the volume that cloud-init is to read.
// It is the directory in which cloud-init looks for the same files.
const SeedPath = "/var/lib/cloud/seed/nocloud"

var shellName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// Supplier gets what a pod takes from the cluster.
type Supplier interface {
	// Supply returns all that it could get, even with an error that names the rest.
	Supply(ctx context.Context, pod Pod, address netip.Addr) (Supplies, error)
}

// Supplies are those of a guest, before the image has its say.
type Supplies struct {
	guest.Supplies
	// Command and Args replace the image's entrypoint and command, and Group that of its user.
	Command, Args []string
	Group         string
	// Changed yields when a later call may answer differently.
	Changed <-chan struct{}
}

// with combines pod and image as Kubernetes does.
func (s Supplies) with(from image.Config) guest.Supplies {
	if s.Workload != nil {
		w := *s.Workload
		w.Args = slices.Concat(from.Entrypoint, from.Cmd)
		if len(s.Command) > 0 {
			w.Args = slices.Concat(s.Command, s.Args)
		} else if len(s.Args) > 0 {
			w.Args = slices.Concat(from.Entrypoint, s.Args)
		}
		if w.User = cmp.Or(w.User, from.User); s.Group != "" {
			user, _, _ := strings.Cut(w.User, ":")
			w.User = user + ":" + s.Group
		}
		w.Env, w.Dir, w.StopSignal = slices.Concat(from.Env, w.Env), cmp.Or(w.Dir, from.Dir), cmp.Or(w.StopSignal, from.StopSignal)
		s.Workload = &w
	}
	sum := sha256.New()
	_ = json.NewEncoder(sum).Encode(s.Supplies) // They are plain values.
	s.Stamp.Digest = fmt.Sprintf("%.16x", sum.Sum(nil))
	return s.Supplies
}

// prepare keeps a VM from first booting before all that its pod names exists, and
// gives a system its seed.
func (w *worker) prepare(ctx context.Context, in Intent) error {
	machine, seed := w.record.Machine, w.path(dataDir, seedFile)
	needed := !w.record.used() && in.Want == lifecycle.Run
	if machine.Config.System() {
		_, missing := os.Stat(seed)
		// A copy of a running system still has the seed of the original.
		needed = missing != nil || !w.record.used() || machine.Memory.FirstMAC != ""
	}
	if !needed {
		return nil
	}
	supplies, err := w.firstSupplies(ctx, in, machine)
	if err != nil || !machine.Config.System() {
		return err
	}
	return because(lifecycle.MissingConfig, image.WriteSeed(seed, supplies.seed(machine)))
}

// firstSupplies fails unless they are whole. An address that is lent is not known yet.
func (w *worker) firstSupplies(ctx context.Context, in Intent, machine identity) (Supplies, error) {
	address, err := w.Network.Reserve(w.record.card(), w.record.Machine.Address)
	if err != nil {
		return Supplies{}, because(lifecycle.Network, err)
	}
	supplies, err := w.supplier.Supply(ctx, in.Pod, cmp.Or(address, netip.IPv4Unspecified()))
	if err == nil && breaksNonRoot(supplies.with(machine.Config).Workload) {
		err = errors.New("the pod has runAsNonRoot, and the command would run as root; set runAsUser")
	}
	return supplies, because(lifecycle.MissingConfig, err)
}

// breaksNonRoot finds what shows without the image's list of users. The agent finds the rest.
func breaksNonRoot(w *guest.Workload) bool {
	user, _, _ := strings.Cut(w.User, ":")
	return w.Security.NonRoot && (user == "" || user == "0" || user == "root")
}

// seed has what the pod mounts at SeedPath, and defaults for the rest.
func (s Supplies) seed(machine identity) map[string][]byte {
	// The MAC is the one name that follows a VM through every move.
	files := map[string][]byte{
		"meta-data": fmt.Appendf(nil, "instance-id: torpor-%x\nlocal-hostname: %q\n", []byte(machine.mac()), s.Workload.Hostname),
		"user-data": []byte("#cloud-config\n{}\n"),
	}
	for _, entry := range s.Workload.Env {
		if name, value, _ := strings.Cut(entry, "="); shellName.MatchString(name) {
			files["environment"] = fmt.Appendf(files["environment"], "%s='%s'\n", name, strings.ReplaceAll(value, "'", `'\''`))
		}
	}
	for _, mount := range s.Mounts {
		for _, file := range mount.Files {
			if mount.Path == SeedPath {
				files[file.Path] = file.Content
			}
		}
	}
	return files
}

// supply keeps a guest's supplies up to date.
func (w *worker) supply(in Intent, now heard) {
	t, config, has := w.watch, w.record.Machine.Config, now.agent.Supplied.Digest
	t.keep("supply", keyIf(now.agent.Command != "" && !t.system && t.address.IsValid(), now.agent.BootID), func(ctx context.Context) {
		for failures := 0; ; {
			supplies, missing := w.supplier.Supply(ctx, in.Pod, t.address)
			made := supplies.with(config)
			if made.Workload != nil {
				t.workload.Store(made.Workload)
			}
			if made.Stamp.Pod != "" && made.Stamp.Digest != has {
				if err := t.link.Tell(ctx, guest.Call{Supply: &made}); errors.Is(err, guest.ErrClosed) || errors.Is(err, guest.ErrNoAgent) {
					pause(ctx, retryDelay.First) // The guest is going, or will answer again.
					if ctx.Err() == nil {
						continue
					}
				} else if err != nil {
					missing = errors.Join(missing, fmt.Errorf("give the guest its files: %w", err))
				} else {
					has = made.Stamp.Digest
				}
			}
			if ctx.Err() != nil {
				return
			}
			var again <-chan time.Time
			if missing == nil {
				failures = 0
				w.hearOf(func(h *heard) { h.missing = "" })
			} else {
				if failures == 0 {
					w.tell(in.Pod, true, string(lifecycle.MissingConfig), "%v", missing)
				}
				w.hearOf(func(h *heard) { h.missing = missing.Error() })
				again = time.After(retryDelay.Delay(failures))
				failures++
			}
			select {
			case <-supplies.Changed:
			case <-again:
			case <-ctx.Done():
				return
			}
		}
	})
}
