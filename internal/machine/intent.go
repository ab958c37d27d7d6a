package machine

import (
	"cmp"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
)

// The sizes that a VM may have.
const (
	MaxCPUs = 255
	// MinMemory is what the kernel needs to unpack itself and the initramfs.
	MinMemory = 128 << 20
	MaxMemory = 4 << 40
	MinDisk   = 64 << 20
	MaxDisk   = 8 << 40
)

// Pod identifies one pod. Only its UID tells it from a namesake.
type Pod struct {
	UID       string `json:"uid"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Intent is everything that a pod asks for.
type Intent struct {
	Pod  Pod
	Want lifecycle.Want
	// Generation is echoed in the status that answers this intent.
	Generation string
	Spec       Spec
}

// Spec describes the machine that a pod wants.
type Spec struct {
	// Name is the VM's name, under which its state is kept.
	Name string
	// Refusal is why no machine can be made for this pod. One that has run is not affected.
	Refusal string
	// MustRestore forbids a blank machine.
	MustRestore bool
	// NoDeadline exempts the pod from the address deadline.
	NoDeadline bool

	Image string
	// PullSecrets name Secrets in the pod's namespace, for images and snapshots.
	PullSecrets []string
	Size        Size
	// Backends are the hypervisors that may run it. A boot takes the first.
	Backends []string
	// AskedBackend is the one that the pod names, if any.
	AskedBackend string
	// A zero limit is none.
	MilliCPURequest, MilliCPULimit int64

	Hostname string
	// Command and Args replace the image's entrypoint and command.
	Command, Args []string
	Env           []string
	Dir           string
	User, Group   string
	Restart       guest.RestartPolicy
}

// Size is fixed when a machine is made.
type Size struct {
	CPUs        int   `json:"cpus"`
	MemoryBytes int64 `json:"memoryBytes"`
	DiskBytes   int64 `json:"diskBytes"`
	HugePages   bool  `json:"hugePages,omitempty"`
}

// workload combines pod and image as Kubernetes does.
func (s Spec) workload(from image.Config) guest.Workload {
	args := slices.Concat(from.Entrypoint, from.Cmd)
	if len(s.Command) > 0 {
		args = slices.Concat(s.Command, s.Args)
	} else if len(s.Args) > 0 {
		args = slices.Concat(from.Entrypoint, s.Args)
	}
	user := cmp.Or(s.User, from.User)
	if s.Group != "" {
		user, _, _ = strings.Cut(user, ":")
		user += ":" + s.Group
	}
	return guest.Workload{
		Hostname: s.Hostname,
		Args:     args,
		Env:      slices.Concat(from.Env, s.Env),
		Dir:      cmp.Or(s.Dir, from.Dir),
		User:     user,
		Restart:  s.Restart,
	}
}
