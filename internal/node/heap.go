package node

import (
	"os"
	"runtime/debug"
)

// heapGrowth is how far the heap may grow between two garbage collections, in percent. An idle daemon collects
// seldom, so at Go's default of 100 it holds on to the peak of its last burst of work, in memory that guests could use.
const heapGrowth = 40

// LimitHeapGrowth sets the garbage collector's target for this process, unless the variable GOGC has set one.
func LimitHeapGrowth() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(heapGrowth)
	}
}
