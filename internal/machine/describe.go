package machine

import (
	"fmt"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/snapshot"
)

// Fact is one line about a machine.
type Fact struct {
	Label string `json:"label"`
	Text  string `json:"text"`
}

// Describe says what kind of machine a snapshot holds. The text is the snapshot's, and not yet cleaned.
func Describe(s snapshot.Snapshot) []Fact {
	m, err := identityOf(s)
	if err != nil {
		return []Fact{{"Problem", err.Error()}}
	}
	owner := m.Namespace
	if m.Template {
		owner = "any; this is a published template"
	}
	return []Fact{
		{"Namespace", owner},
		{"Image", image.Redact(m.Image)},
		{"Image digest", m.Config.Digest},
		{"Size", fmt.Sprintf("%d CPUs, %s of memory, %s of disk", m.Size.CPUs, Bytes(m.Size.MemoryBytes), Bytes(m.Size.DiskBytes))},
		{"Hypervisor", fmt.Sprintf("%s %s with %s, on %s", m.Platform.Hypervisor, m.Platform.Version, m.Platform.Accelerator, m.Platform.CPU)},
	}
}
