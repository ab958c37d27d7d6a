package guest

import "time"

// Supplies are what a guest gets from its pod and the cluster. Files change at
// once, and the rest at the command's next start.
type Supplies struct {
	Stamp Stamp `json:"stamp"`
	// Workload is nil while some part is missing. What is there still replaces older files.
	Workload *Workload `json:"workload,omitempty"`
	Mounts   []Mount   `json:"mounts,omitempty"`
	// Hosts and Resolver are the contents of /etc/hosts and /etc/resolv.conf.
	Hosts    string `json:"hosts"`
	Resolver string `json:"resolver"`
}

// Stamp tells supplies apart.
type Stamp struct {
	// Pod is the UID of the one that they are for.
	Pod    string `json:"pod"`
	Digest string `json:"digest"`
	// Expires is when a token among them does, if there is one.
	Expires time.Time `json:"expires,omitzero"`
}

// Workload is the command that a guest exists to run.
type Workload struct {
	Hostname string   `json:"hostname"`
	Args     []string `json:"args"`
	Env      []string `json:"env,omitempty"`
	Dir      string   `json:"dir,omitempty"`
	// User is "user" or "user:group", by name or number.
	User    string        `json:"user,omitempty"`
	Restart RestartPolicy `json:"restart,omitempty"`

	// Stdin is kept open for those who attach, and with StdinOnce until the first has left.
	Stdin     bool `json:"stdin,omitempty"`
	StdinOnce bool `json:"stdinOnce,omitempty"`
	TTY       bool `json:"tty,omitempty"`

	Security  Security `json:"security,omitzero"`
	PostStart *Hook    `json:"postStart,omitempty"`
	PreStop   *Hook    `json:"preStop,omitempty"`
	// StopSignal is a name or a number. The default is SIGTERM.
	StopSignal string `json:"stopSignal,omitempty"`
	// MessageFile is where the command may leave its last words. With MessageFromLog,
	// the end of its output stands in for them when it fails.
	MessageFile    string `json:"messageFile,omitempty"`
	MessageFromLog bool   `json:"messageFromLog,omitempty"`
}

// Security limits the command, and whatever is run beside it.
type Security struct {
	NonRoot      bool `json:"nonRoot,omitempty"`
	ReadOnlyRoot bool `json:"readOnlyRoot,omitempty"`
	NoEscalation bool `json:"noEscalation,omitempty"`
	// Dropped has a bit for each capability that no process may have.
	Dropped uint64 `json:"dropped,omitempty"`
	// Groups are added to those that the image gives the user, or with OnlyGroups replace them.
	Groups     []uint32 `json:"groups,omitempty"`
	OnlyGroups bool     `json:"onlyGroups,omitempty"`
	// Sysctls are by their path below /proc/sys.
	Sysctls map[string]string `json:"sysctls,omitempty"`
}

// Hook is one of a program to run, an HTTP request to send, and a time to sleep.
type Hook struct {
	Args    []string      `json:"args,omitempty"`
	Address string        `json:"address,omitempty"`
	Request string        `json:"request,omitempty"`
	Sleep   time.Duration `json:"sleep,omitempty"`
}

// Medium is what a volume is made of.
type Medium string

const (
	// OnDisk starts empty, and lasts as long as the VM's disk.
	OnDisk Medium = "disk"
	// InMemory starts empty, and lasts until the guest reboots.
	InMemory Medium = "memory"
	// OfFiles has what the node sends, in memory and read-only.
	OfFiles Medium = "files"
)

// Mount puts a volume, or a part of one, at a path.
type Mount struct {
	Path     string `json:"path"`
	Volume   string `json:"volume"`
	SubPath  string `json:"subPath,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`

	Medium Medium `json:"medium"`
	// Bytes limits one that is in memory, unless it is zero.
	Bytes int64 `json:"bytes,omitempty"`
	// Group owns the volume and all in it.
	Group uint32 `json:"group,omitempty"`
	Files []File `json:"files,omitempty"`
}

// File has a relative path that stays within its volume.
type File struct {
	Path    string `json:"path"`
	Mode    uint32 `json:"mode"`
	Owner   uint32 `json:"owner,omitempty"`
	Content []byte `json:"content"`
}
