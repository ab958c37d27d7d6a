//go:build !amd64

package vmproc

// HostAddressBits is zero, for unknown, since guests are only emulated here.
func HostAddressBits() int { return 0 }
