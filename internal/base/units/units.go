// Package units writes quantities as people read them.
package units

import (
	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// Bytes writes a size in binary units, such as 1.5 GiB.
func Bytes(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// CPUs writes a number of processors, such as 1 CPU or 2 CPUs.
func CPUs(count int) string { return english.Plural(count, "CPU", "CPUs") }
