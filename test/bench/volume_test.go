package bench

import (
	"fmt"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// The rounds alternate between the two disks, and the guest bypasses its page cache.
func BenchmarkClaimSpeed(b *testing.B) {
	r := rig.New(b)
	g := r.Create("speed", "node-1", rig.WithShell("256Mi"), rig.Annotated("cocoonset.cocoonstack.io/storage", "2Gi"), r.CreateClaim("speed", "2Gi").At("/claim"))
	g.Await("ready", "")
	for _, c := range []struct{ what, command string }{
		{"write 512 MiB", "dd if=/dev/zero of=%s/file bs=1M count=512 oflag=direct conv=notrunc,fsync"},
		{"read 512 MiB", "dd if=%s/file of=/dev/null bs=1M iflag=direct"},
		{"write 5,000 pages", "dd if=/dev/zero of=%s/file bs=4k count=5000 oflag=direct conv=notrunc,fsync"},
		{"read 5,000 pages", "dd if=%s/file of=/dev/null bs=4k count=5000 iflag=direct"},
	} {
		took := map[string]samples{}
		for range 2*rounds + 1 {
			for _, dir := range []string{"", "/claim"} {
				took[dir] = append(took[dir], timed(func() { g.Shell(fmt.Sprintf(c.command, dir), nil) }))
			}
		}
		speed := took[""].median() / took["/claim"].median()
		reportTarget(r, speed >= 0.9, "%s: %v s on a claim, %v s on the root disk: %.0f%% of its speed, of 90%%", c.what, took["/claim"], took[""], 100*speed)
	}
}

// The volume is filled from outside, in a part that the file system does not use, because an emulated guest would take
// too long. The changes are random bytes, which do not compress, and the guest writes them as files.
func BenchmarkReleasingAVolume(b *testing.B) {
	const changes = 100
	r := rig.New(b)
	claim := r.CreateClaim("large", "64Gi")
	run := func() *rig.Guest {
		g := r.Create("large", "node-1", rig.WithShell("256Mi"), claim.At("/claim"))
		g.Await("ready", "")
		return g
	}
	release := func(g *rig.Guest) (seconds, mebibytes float64) {
		before := r.RegistryBytes()
		seconds = timed(g.Remove)
		return seconds, (r.RegistryBytes() - before) / rig.MiB
	}
	g := run()
	file := r.VolumeFile("node-1", claim.Volume())
	newCorpus(r).writeUnique(file, 40*rig.GiB+256*rig.MiB, 5*rig.GiB)
	seconds, sent := release(g)
	fmt.Printf("The first release takes %.1f s, and sends %.0f MiB.\n", seconds, sent)

	var took, bytes samples
	for n := range 3 {
		g = run()
		g.Shell(fmt.Sprintf("head -c %d /dev/urandom >/claim/%d", changes*rig.MiB, n), nil)
		seconds, sent = release(g)
		took, bytes = append(took, seconds), append(bytes, sent)
	}
	testenv.Must(b, rig.Same("the changes were sent", bytes.median() >= changes, true))
	reportTarget(r, bytes.median() <= 1.5*changes, "release 5 GiB after %d MiB of changes: %v MiB sent, of %.0f allowed, in %v s", changes, bytes, 1.5*changes, took)
}
