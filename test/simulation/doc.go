// Package simulation holds no code but a test, which puts the real machine manager,
// lifecycle and snapshot code through random histories on a fake clock.
//
// Two nodes share one VM name, a cluster and a registry, and in every fourth history a volume. In every third, the VM has
// checkpoints, goes back to them, and loses its node. In a quarter, its state ends with its controller. A node's daemon stops
// before and after each call that leaves a trace, and a seeded scheduler lets one
// such call go at a time. Between any two, pods come, go and fork, packets arrive, parts fail,
// daemons die, time limits pass, the namespace is made anew, and the registry loses data
// or goes back in time. An observer that knows the guest's newest state checks the promises after
// each step. Then the faults end, and the history must converge and leave nothing.
//
// A failure prints its seed and its steps. To see one history again:
//
//	go test ./test/simulation -seed=1234 -v
//
// The seed fixes every choice of the scheduler's. The jitter of the daemon's own
// retries is not seeded, so -seed runs the history a number of times.
package simulation
