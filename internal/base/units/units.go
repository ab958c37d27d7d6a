// Package units writes quantities as people read them.
package units

import "github.com/dustin/go-humanize"

// Bytes writes a size in binary units, such as 1.5 GiB.
func Bytes(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
