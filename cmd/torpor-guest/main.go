// Command torpor-guest is the init process and agent of a Torpor guest. The node packs it into the
// initramfs. A full-OS guest can run it as a service instead. It is not meant to be run on a host.
package main

import (
	"errors"
	"log"
	"os"
	"runtime"

	"github.com/torpor/torpor/internal/guest/agent"
	"github.com/torpor/torpor/internal/guest/container"
	"github.com/torpor/torpor/internal/guest/modules"
)

// Other threads enter containers. The first must not, because /proc/self describes that one.
func init() { runtime.LockOSThread() }

func main() {
	err := errors.New("`torpor node` makes this a guest's init; in a guest that has its own, run `torpor-guest serve`")
	switch name, args := os.Args[0], os.Args[1:]; {
	case name == container.InitName:
		container.Init()
	case name == container.PauseName:
		container.Pause()
	case name == agent.ModprobeName && len(args) > 0:
		if err = modules.Load(agent.ModuleDisk, args[len(args)-1]); err == nil {
			return
		}
	case os.Getpid() == 1 && len(args) == 0:
		err = agent.Init("")
	case os.Getpid() == 1:
		err = agent.Init(args[len(args)-1])
	case len(args) == 1 && args[0] == "serve":
		err = agent.Serve()
	}
	// When init exits, the kernel panics and the node sees the VM end.
	log.SetFlags(0)
	log.Fatalln("torpor-guest:", err)
}
