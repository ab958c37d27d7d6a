package guest

import (
	"encoding/binary"
	"errors"
	"time"
)

// Call is the first value on a stream, and asks for exactly one thing. The agent answers at once. For
// Exec, Attach, Forward, Logs and Image, it answers again when the call ends.
type Call struct {
	Supply *PodConfig `json:"supply,omitempty"`
	Clock  *Clock     `json:"clock,omitempty"`
	// Time sets the clock of a guest that was paused.
	Time time.Time `json:"time,omitzero"`
	// Usage asks what each running container uses.
	Usage bool `json:"usage,omitempty"`
	// Sleep asks for the guest's SleepTerms.
	Sleep bool   `json:"sleep,omitempty"`
	Flush *Flush `json:"flush,omitempty"`
	Grow  *Grow  `json:"grow,omitempty"`
	// Forward is a TCP port to connect to. Without a Host, that is on the guest's loopback or else on its own addresses.
	Forward uint16 `json:"forward,omitempty"`
	Host    string `json:"host,omitempty"`

	// Container names the container that the remaining calls are about.
	Container string  `json:"container,omitempty"`
	Logs      *Logs   `json:"logs,omitempty"`
	Stop      *Stop   `json:"stop,omitempty"`
	Exec      *Exec   `json:"exec,omitempty"`
	Attach    *Attach `json:"attach,omitempty"`
	Probed    *Probed `json:"probed,omitempty"`
	// Image announces an image, whose files follow as a tar archive.
	Image *Image `json:"image,omitempty"`
}

// isSession reports whether a user has asked for the call, rather than the node itself.
func (c Call) isSession() bool {
	probes := c.Exec != nil && c.Exec.Tied || c.Host != "" || c.Probed != nil
	tends := c.Supply != nil || c.Image != nil || c.Logs != nil || c.Stop != nil || c.Usage || c.Sleep || c.Clock != nil || !c.Time.IsZero() || c.Flush != nil || c.Grow != nil
	return !probes && !tends
}

// Answer is the agent's reply to a Call. Problem is set if the call failed.
type Answer struct {
	Problem  string `json:"problem,omitempty"`
	ExitCode uint8  `json:"exitCode,omitempty"`
	// Time is the guest's clock, in the answer to a Clock call.
	Time time.Time `json:"time,omitzero"`
	// Usage answers the call of that name, by container.
	Usage map[string]Usage `json:"usage,omitempty"`
	// Disks answers that call too, with the mounted claims by serial number.
	Disks map[string]DiskUsage `json:"disks,omitempty"`
	// Sleep answers the call of that name.
	Sleep SleepTerms `json:"sleep,omitzero"`
}

// SleepTerms is what a guest's programs ask of a sleep that is about to begin.
type SleepTerms struct {
	// Held is true if one of them holds the guest awake.
	Held bool `json:"held,omitempty"`
	// WakeAt, unless zero, is the earliest time for which one has asked.
	WakeAt time.Time `json:"wakeAt,omitzero"`
	// Passed, unless zero, is the latest such time that has come since the last call.
	Passed time.Time `json:"passed,omitzero"`
	// Problem says which request cannot be read. The guest must then stay awake.
	Problem string `json:"problem,omitempty"`
}

// DiskUsage is what the file system on a claim holds.
type DiskUsage struct {
	Bytes          uint64 `json:"bytes"`
	UsedBytes      uint64 `json:"usedBytes"`
	AvailableBytes uint64 `json:"availableBytes"`
	Inodes         uint64 `json:"inodes"`
	FreeInodes     uint64 `json:"freeInodes"`
}

// Flush writes everything that the guest has cached to its disks, and empties the journals of its claims.
type Flush struct {
	// Final leaves the claims' file systems clean, and holds up every later write to them. The VM must end next.
	Final bool `json:"final,omitempty"`
}

// Grow has a file system fill its disk, once that has the given size. It may be repeated.
type Grow struct {
	// Serial is empty for the root disk.
	Serial string `json:"serial,omitempty"`
	Bytes  int64  `json:"bytes"`
}

// Usage is what the current run of a container uses.
type Usage struct {
	CPU time.Duration `json:"cpu"`
	// WorkingSetBytes is MemoryBytes without the file cache that is not in use.
	MemoryBytes     uint64 `json:"memoryBytes"`
	WorkingSetBytes uint64 `json:"workingSetBytes"`
}

// Probed says that one run of a command has passed its startup probe.
type Probed struct {
	Run uint32 `json:"run"`
}

// Logs asks for the command's output from a byte offset. Each Data frame of the reply holds one Chunk.
type Logs struct {
	From uint64 `json:"from"`
}

// Stop ends one run of the command gracefully. It may be repeated.
type Stop struct {
	Run   uint32        `json:"run"`
	Grace time.Duration `json:"grace"`
	// Final stops every container of the pod, in the order that a kubelet keeps, and prevents any restart.
	Final bool `json:"final,omitempty"`
}

// Exec runs a program beside the command, with the command's user, limits and environment.
type Exec struct {
	Args  []string     `json:"args"`
	Stdin bool         `json:"stdin,omitempty"`
	TTY   bool         `json:"tty,omitempty"`
	Size  TerminalSize `json:"size,omitzero"`
	// Tied kills the program when its stream ends. Without it, the program only loses its input and
	// output.
	Tied bool `json:"tied,omitempty"`
}

// Attach connects to the command's own input and output.
type Attach struct {
	Stdin bool `json:"stdin,omitempty"`
}

// TerminalSize is the payload of Resize.
type TerminalSize struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Chunk is output of the command, in whole lines unless one is very long.
type Chunk struct {
	ChunkHeader
	Data []byte
}

// ChunkHeader precedes a chunk's data. Its fields are sent in order, big-endian.
type ChunkHeader struct {
	// Offset is the number of bytes that the command wrote before this chunk, since boot.
	Offset   uint64
	UnixNano int64
	Run      uint32
}

// MaxChunk bounds a chunk's data.
const MaxChunk = 16 << 10

// Encode returns the chunk as the payload of one frame.
func (c Chunk) Encode() []byte {
	// Encoding a fixed-size value cannot fail.
	header, _ := binary.Append(nil, binary.BigEndian, c.ChunkHeader)
	return append(header, c.Data...)
}

func decodeChunk(payload []byte) (c Chunk, err error) {
	n, err := binary.Decode(payload, binary.BigEndian, &c.ChunkHeader)
	c.Data = payload[n:]
	if err != nil || len(c.Data) == 0 || len(c.Data) > MaxChunk {
		return c, errors.New("the guest sent a malformed chunk of its log")
	}
	return c, nil
}
