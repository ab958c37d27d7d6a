package guest

import "time"

// PodConfig is what a guest gets from its pod and the cluster. Files are updated at
// once, and the rest applies at the command's next start.
type PodConfig struct {
	Stamp Stamp `json:"stamp"`
	// Workload is nil while part of the config, such as a Secret, is missing. The files that are
	// present still replace older ones.
	Workload *Workload `json:"workload,omitempty"`
	Mounts   []Mount   `json:"mounts,omitempty"`
	// Hosts and Resolver are the contents of /etc/hosts and /etc/resolv.conf.
	Hosts    string `json:"hosts"`
	Resolver string `json:"resolver"`
}

// Stamp identifies one version of a pod config.
type Stamp struct {
	// Pod is the UID of the pod that the config belongs to.
	Pod    string `json:"pod"`
	Digest string `json:"digest"`
	// Expires is when a token in the config expires. It is zero if there is no token.
	Expires time.Time `json:"expires,omitzero"`
}

// Workload is the pod's command, and how to run it.
type Workload struct {
	Hostname string   `json:"hostname"`
	Args     []string `json:"args"`
	Env      []string `json:"env,omitempty"`
	Dir      string   `json:"dir,omitempty"`
	// User is "user" or "user:group", by name or number.
	User    string        `json:"user,omitempty"`
	Restart RestartPolicy `json:"restart,omitempty"`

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
	Sleep   time.Duration `json:"sleep,omitempty"`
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
)

// Mount puts a volume, or a part of one, at a path.
type Mount struct {
	Path     string `json:"path"`
	Volume   string `json:"volume"`
	SubPath  string `json:"subPath,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`

	Medium Medium `json:"medium"`
	// Bytes limits the size of an InMemory volume. Zero means no limit.
	Bytes int64 `json:"bytes,omitempty"`
	// Group owns the volume and everything in it.
	Group uint32 `json:"group,omitempty"`
	Files []File `json:"files,omitempty"`
}

// File is one file of an OfFiles volume. Its path is relative and stays within the volume.
type File struct {
	Path    string `json:"path"`
	Mode    uint32 `json:"mode"`
	Owner   uint32 `json:"owner,omitempty"`
	Content []byte `json:"content"`
}
