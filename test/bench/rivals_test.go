package bench

import (
	"fmt"
	"os"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// peerVariable names a program that is timed beside the baseline. It is run as `PROGRAM push REPOSITORY DIR`, where DIR
// has a snapshot.json that lists the files to send, and as `PROGRAM pull REPOSITORY DIR`, which must write and sync them.
const peerVariable = "TORPOR_BENCH_PEER"

// rival is another way to move the files of a snapshot.
type rival interface {
	push(dir string)
	pull(dir string)
}

type peer struct {
	*rig.Rig
	repository string
}

func (p peer) push(dir string) { p.Run(os.Getenv(peerVariable), "push", p.repository, dir) }

func (p peer) pull(dir string) { p.Run(os.Getenv(peerVariable), "pull", p.repository, dir) }

// rivals holds the baseline, and the peer if there is one, by their names.
type rivals map[string]rival

// newRivals returns rivals that have pushed nothing yet.
func newRivals(r *rig.Rig, prefix, name string) rivals {
	all := rivals{"the baseline": newBaseline(r, prefix+"/baseline-"+name)}
	if os.Getenv(peerVariable) != "" {
		all["the peer"] = peer{r, prefix + "/peer-" + name}
	}
	return all
}

// contest has the times of Torpor and of each rival for one task.
type contest struct {
	ours   samples
	theirs map[string]samples
}

func (c *contest) add(name string, seconds float64) {
	if c.theirs == nil {
		c.theirs = map[string]samples{}
	}
	c.theirs[name] = append(c.theirs[name], seconds)
}

func (c *contest) push(all rivals, data string) {
	for name, one := range all {
		c.add(name, timed(func() { one.push(data) }))
	}
}

func (c *contest) pull(r *rig.Rig, all rivals) {
	for name, one := range all {
		dir := r.ScratchDir()
		c.add(name, timed(func() { one.pull(dir) }))
		testenv.Must(r, os.RemoveAll(dir))
	}
}

// report holds Torpor to the target against the peer, or against the baseline if there is no peer.
func (c *contest) report(r *rig.Rig, what string, target float64) {
	for name, theirs := range c.theirs {
		faster := theirs.median() / c.ours.median()
		text := fmt.Sprintf("%s: %v s, %s %v s: %.2f times as fast", what, c.ours, name, theirs, faster)
		if name == "the peer" || len(c.theirs) == 1 {
			reportTarget(r, faster >= target, "%s, of %g", text, target)
		} else {
			fmt.Println("      ", text)
		}
	}
}
