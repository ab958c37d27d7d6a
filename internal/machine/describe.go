package machine

import (
	"fmt"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/snapshot"
)

// Fact is one line about a saved machine. Its text is the snapshot's, and not yet cleaned.
type Fact struct{ Label, Text string }

// Describe says what kind of machine a snapshot holds.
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
