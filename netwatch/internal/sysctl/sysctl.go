// Package sysctl reads and writes the kernel's settings for IPv4.
package sysctl

import (
	"os"
	"strings"
)

const dir = "/proc/sys/net/ipv4/"

// Get returns "" for a setting that cannot be read.
func Get(name string) string {
	now, _ := os.ReadFile(dir + name)
	return strings.TrimSpace(string(now))
}

// Set does nothing if the setting already has the value, because /proc/sys may be read-only in a container.
func Set(name, value string) error {
	if Get(name) == value {
		return nil
	}
	return os.WriteFile(dir+name, []byte(value), 0)
}
