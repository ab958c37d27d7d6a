package guest

import (
	"encoding/binary"
	"errors"
	"time"
)

// Call is the first value on a stream, and has one field set. The agent answers
// at once. After Exec, Attach, Forward and Logs it answers again at their end.
type Call struct {
	Supply *Supplies `json:"supply,omitempty"`
	Logs   *Logs     `json:"logs,omitempty"`
	Stop   *Stop     `json:"stop,omitempty"`
	Exec   *Exec     `json:"exec,omitempty"`
	Attach *Attach   `json:"attach,omitempty"`
	Clock  *Clock    `json:"clock,omitempty"`
	// Time sets the clock of a guest that was paused.
	Time time.Time `json:"time,omitzero"`
	// Forward is a TCP port of the guest's loopback, or else of its own addresses.
	Forward uint16 `json:"forward,omitempty"`
}

// Answer has a Problem if a call failed.
type Answer struct {
	Problem  string `json:"problem,omitempty"`
	ExitCode uint8  `json:"exitCode,omitempty"`
	// Time is the guest's, in the answer to Clock.
	Time time.Time `json:"time,omitzero"`
}

// Logs asks for the command's output from a byte on, as Data that holds chunks.
type Logs struct {
	From uint64 `json:"from"`
}

// Stop ends one run of the command gracefully. It may be repeated.
type Stop struct {
	Run   uint32        `json:"run"`
	Grace time.Duration `json:"grace"`
	// Final ends whichever run there is, and no other follows.
	Final bool `json:"final,omitempty"`
}

// Exec runs a program beside the command, with the user, limits and environment that the pod gives that.
type Exec struct {
	Args  []string     `json:"args"`
	Stdin bool         `json:"stdin,omitempty"`
	TTY   bool         `json:"tty,omitempty"`
	Size  TerminalSize `json:"size,omitzero"`
	// Tied kills the program when its stream ends. Otherwise it only loses its input and output.
	Tied bool `json:"tied,omitempty"`
}

// Attach joins the command's own input and output.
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

// ChunkHeader is sent in this order, big-endian.
type ChunkHeader struct {
	// Offset counts the bytes since boot.
	Offset   uint64
	UnixNano int64
	Run      uint32
}

// MaxChunk bounds a chunk's data.
const MaxChunk = 16 << 10

// Encode gives the payload of one frame.
func (c Chunk) Encode() []byte {
	header, _ := binary.Append(nil, binary.BigEndian, c.ChunkHeader) // It has a fixed size.
	return append(header, c.Data...)
}

func decodeChunk(payload []byte) (c Chunk, err error) {
	n, err := binary.Decode(payload, binary.BigEndian, &c.ChunkHeader)
	if c.Data = payload[n:]; err != nil || len(c.Data) == 0 || len(c.Data) > MaxChunk {
		return c, errors.New("the guest sent a malformed chunk of its log")
	}
	return c, nil
}
