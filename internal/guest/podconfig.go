package guest

import (
	"slices"
	"time"
)

// Main is the name by which a guest knows its pod's first ordinary container. The VM's disk is made from that container's image.
const Main = ""

const (
	// MaxContainers limits a pod's init and ordinary containers together.
	MaxContainers = 64
	// MaxEphemeral limits its ephemeral ones.
	MaxEphemeral = 64
)

// PodConfig is what a guest gets from its pod and the cluster. Files are updated at once, containers
// come and go at once, their limits change at once, and the rest applies at a command's next start.
type PodConfig struct {
	Stamp Stamp `json:"stamp"`
	// Container is the main container. If its root is the disk, the node has already combined its workload with its image.
	Container
	// Others are the pod's other containers, in the order in which they start: init containers, ordinary ones and ephemeral ones.
	Others []Container `json:"others,omitempty"`
	// Done names the containers that ended for good before the guest last booted.
	Done []string `json:"done,omitempty"`

	// Hosts and Resolver are the contents of /etc/hosts and /etc/resolv.conf.
	Hosts    string `json:"hosts"`
	Resolver string `json:"resolver"`
	// ShareProcesses puts all containers into one PID namespace.
	ShareProcesses bool `json:"shareProcesses,omitempty"`
	// Grace is how long containers get to end when the agent itself stops them, as it does sidecars once the others are done.
	Grace time.Duration `json:"grace,omitempty"`
}

// InOrder returns all containers in the order in which they start.
func (c PodConfig) InOrder() []Container {
	inits := 0
	for inits < len(c.Others) && c.Others[inits].Role.Initializes() {
		inits++
	}
	return slices.Concat(c.Others[:inits], []Container{c.Container}, c.Others[inits:])
}

// Complete reports whether the config has everything that the pod needs to be ready.
func (c PodConfig) Complete() bool {
	return !slices.ContainsFunc(c.InOrder(), func(one Container) bool { return one.Workload == nil && one.Role != Ephemeral })
}

// Role says what part a container plays in its pod's life.
type Role string

const (
	// Ordinary containers start once the pod is initialized. The pod ends when they all have.
	Ordinary Role = ""
	// Init containers run one at a time, and each must succeed before the next container starts.
	Init Role = "init"
	// Sidecar containers start among the init containers, and keep running until all ordinary ones have ended.
	Sidecar Role = "sidecar"
	// Ephemeral containers are added to a running pod, and run once.
	Ephemeral Role = "ephemeral"
)

// Initializes reports whether the role is that of an entry in a pod's initContainers.
func (r Role) Initializes() bool { return r == Init || r == Sidecar }

// Container is one container of a pod.
type Container struct {
	Name string `json:"name,omitempty"`
	Role Role   `json:"role,omitempty"`
	// Image is the reference of the image that the container's root must be made from. It is empty if that root is the disk itself.
	Image string `json:"image,omitempty"`
	// FirstImage, unless empty, names the root that the main container began with, which is never removed.
	FirstImage string `json:"firstImage,omitempty"`
	// Target, unless nil, names the container whose processes an ephemeral one sees.
	Target *string `json:"target,omitempty"`
	// Workload is nil while part of the config, such as a Secret, is missing. The files that are
	// present still replace older ones.
	Workload *Workload `json:"workload,omitempty"`
	Mounts   []Mount   `json:"mounts,omitempty"`
}

// Root names the image of the container's root.
func (c Container) Root() ImageUse { return ImageUse{Reference: c.Image} }

// Images names every image that the container needs in order to start.
func (c Container) Images() []ImageUse {
	uses := []ImageUse{c.Root()}
	for _, m := range c.Mounts {
		if m.Medium == OfImage {
			uses = append(uses, ImageUse{Reference: m.Image, Volume: true})
		}
	}
	return uses
}

// RestartPolicy says which exits are followed by another start.
type RestartPolicy string

// These are the restart policies. The empty one means Always.
const (
	Always    RestartPolicy = "Always"
	OnFailure RestartPolicy = "OnFailure"
	Never     RestartPolicy = "Never"
)

// Restarts reports whether an exit with the given code is followed by a start.
func (p RestartPolicy) Restarts(code int) bool {
	return p != Never && (p != OnFailure || code != 0)
}

// RestartRule restarts a command for some exit codes, whatever its restart policy.
type RestartRule struct {
	Codes []int32 `json:"codes"`
	// Except makes the rule apply to all other codes.
	Except bool `json:"except,omitempty"`
	// All restarts every container of the pod, beginning with its init containers.
	All bool `json:"all,omitempty"`
}

// Stamp identifies one version of a pod config.
type Stamp struct {
	// Pod is the UID of the pod that the config belongs to.
	Pod    string `json:"pod"`
	Digest string `json:"digest"`
	// Expires is when a token in the config expires. It is zero if there is no token.
	Expires time.Time `json:"expires,omitzero"`
}

// Workload is a container's command, and how to run it.
type Workload struct {
	Hostname string `json:"hostname"`
	// Command and Args replace the image's entrypoint and command.
	Command  []string  `json:"command,omitempty"`
	Args     []string  `json:"args"`
	Env      []string  `json:"env,omitempty"`
	EnvFiles []EnvFile `json:"envFiles,omitempty"`
	Dir      string    `json:"dir,omitempty"`
	// User is "user" or "user:group", by name or number. Group replaces the group of the image's user.
	User  string `json:"user,omitempty"`
	Group string `json:"group,omitempty"`

	Restart      RestartPolicy `json:"restart,omitempty"`
	RestartRules []RestartRule `json:"restartRules,omitempty"`
	Resources    Resources     `json:"resources,omitzero"`
	// StartupProbe is true if the command counts as started only after a Probed call.
	StartupProbe bool `json:"startupProbe,omitempty"`

	// Stdin keeps standard input open for attach. With StdinOnce, it is closed when the first client
	// leaves.
	Stdin     bool `json:"stdin,omitempty"`
	StdinOnce bool `json:"stdinOnce,omitempty"`
	TTY       bool `json:"tty,omitempty"`

	Security  Security `json:"security,omitzero"`
	PostStart *Hook    `json:"postStart,omitempty"`
	PreStop   *Hook    `json:"preStop,omitempty"`
	// StopSignal is a name or a number. The default is SIGTERM.
	StopSignal string `json:"stopSignal,omitempty"`
	// MessageFile is where the command may write its termination message. With MessageFromLog, a
	// command that fails without writing one gets the end of its output instead.
	MessageFile    string `json:"messageFile,omitempty"`
	MessageFromLog bool   `json:"messageFromLog,omitempty"`
}

// Restarts reports whether an exit with the given code is followed by a start.
func (w Workload) Restarts(code uint8) bool {
	_, ruled := w.RuleFor(code)
	return ruled || w.Restart.Restarts(int(code))
}

// RuleFor returns the first restart rule that applies to an exit code.
func (w Workload) RuleFor(code uint8) (_ RestartRule, found bool) {
	for _, rule := range w.RestartRules {
		if slices.Contains(rule.Codes, int32(code)) != rule.Except {
			return rule, true
		}
	}
	return RestartRule{}, false
}

// EnvFile is a variable whose value is read from a file in an emptyDir volume, each time the command starts.
type EnvFile struct {
	Name     string `json:"name"`
	Volume   string `json:"volume"`
	Path     string `json:"path"`
	Key      string `json:"key"`
	Optional bool   `json:"optional,omitempty"`
}

// Resources are what a container's cgroup enforces. Zero means no request or no limit.
type Resources struct {
	MilliCPURequest int64 `json:"milliCpuRequest,omitempty"`
	MilliCPULimit   int64 `json:"milliCpuLimit,omitempty"`
	MemoryLimit     int64 `json:"memoryLimit,omitempty"`
}

// Security limits the command, and every exec and hook.
type Security struct {
	NonRoot      bool `json:"nonRoot,omitempty"`
	ReadOnlyRoot bool `json:"readOnlyRoot,omitempty"`
	NoEscalation bool `json:"noEscalation,omitempty"`
	// Dropped has a bit for each capability that no process may have.
	Dropped uint64 `json:"dropped,omitempty"`
	// Groups are added to those that the image gives the user, or with OnlyGroups replace them.
	Groups     []uint32 `json:"groups,omitempty"`
	OnlyGroups bool     `json:"onlyGroups,omitempty"`
	// Sysctls are keyed by their path below /proc/sys.
	Sysctls map[string]string `json:"sysctls,omitempty"`
}

// Hook is a lifecycle hook. It runs a program, sends an HTTP request or sleeps.
type Hook struct {
	Args    []string      `json:"args,omitempty"`
	Address string        `json:"address,omitempty"`
	Request string        `json:"request,omitempty"`
	TLS     bool          `json:"tls,omitempty"`
	Sleep   time.Duration `json:"sleep,omitempty"`
	// Failure, unless empty, is the error with which the hook fails.
	Failure string `json:"failure,omitempty"`
}

// Medium is the kind of storage behind a volume.
type Medium string

const (
	// OnDisk starts empty, and lasts as long as the VM's disk.
	OnDisk Medium = "disk"
	// InMemory starts empty, and lasts until the guest reboots.
	InMemory Medium = "memory"
	// OfFiles holds the files that the node sends, in memory and read-only.
	OfFiles Medium = "files"
	// InHugePages is like InMemory, and takes huge pages from the guest's free memory as it needs them.
	InHugePages Medium = "hugePages"
	// OfImage holds the files of an image, read-only.
	OfImage Medium = "image"
	// OfClaim is the file system on a disk of its own.
	OfClaim Medium = "claim"
	// RawClaim is such a disk itself, as a block device.
	RawClaim Medium = "device"
)

// Propagation says whether a container sees what others mount below a volume, and they what it does.
type Propagation string

// These are the kinds of propagation, under Kubernetes' names. Any other means none.
const (
	HostToContainer Propagation = "HostToContainer"
	Bidirectional   Propagation = "Bidirectional"
)

// Mount puts a volume, or a part of one, at a path.
type Mount struct {
	Path     string `json:"path"`
	Volume   string `json:"volume"`
	SubPath  string `json:"subPath,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	// Options are any of noexec, nosuid and nodev.
	Options     []string    `json:"options,omitempty"`
	Propagation Propagation `json:"propagation,omitempty"`

	Medium Medium `json:"medium"`
	// Image is the reference of an OfImage volume.
	Image string `json:"image,omitempty"`
	// Serial is the serial number of a claim's disk, and DiskOptions are the mount options of its file system.
	Serial      string   `json:"serial,omitempty"`
	DiskOptions []string `json:"diskOptions,omitempty"`
	// GroupOnRootMismatch gives a claim's files to Group only if its top directory is not that group's yet.
	GroupOnRootMismatch bool `json:"groupOnRootMismatch,omitempty"`
	// Bytes limits the size of a volume that starts empty. Zero means no limit.
	Bytes int64 `json:"bytes,omitempty"`
	// Mode holds the permissions of a volume that starts empty. If it is nil, everyone may write.
	Mode *uint32 `json:"mode,omitempty"`
	// Group owns the volume and everything in it.
	Group uint32 `json:"group,omitempty"`
	Files []File `json:"files,omitempty"`
	// Secret means that the files include a Secret, a token or a private key.
	Secret bool `json:"secret,omitempty"`
}

// File is one file of an OfFiles volume. Its path is relative and stays within the volume.
type File struct {
	Path    string `json:"path"`
	Mode    uint32 `json:"mode"`
	Owner   uint32 `json:"owner,omitempty"`
	Content []byte `json:"content"`
}
