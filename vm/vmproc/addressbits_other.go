//go:build !amd64

package vmproc

// HostAddressBits returns zero, which means unknown. Guests are only emulated on this architecture.
func HostAddressBits() int { return 0 }
