// Command torpor-guest is the init process and agent of a Torpor guest. The
// node packs it into the initramfs; it is not meant to be run on a host.
package main

import (
	"fmt"
	"os"

	"github.com/torpor/torpor/internal/guest/agent"
)

func main() {
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "torpor-guest runs only as a guest's init; `torpor node` puts it there")
		os.Exit(2)
	}
	rootDevice := ""
	if len(os.Args) > 1 {
		rootDevice = os.Args[len(os.Args)-1]
	}
	// When init exits, the kernel panics and the node sees the VM end.
	fmt.Fprintln(os.Stderr, "torpor-guest:", agent.Run(rootDevice))
	os.Exit(1)
}
