package snapshot

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/repack"
	"github.com/torpor/torpor/test/testenv"
)

// packModel simulates a push's decisions for incompressible data, at sizes that no test could write.
type packModel struct {
	packs []repack.Usage
	sent  int64
}

func (l *packModel) send(bytes int64, streams int) {
	size := formatLimits.PackBytes(repack.Sum(l.packs).LiveBytes + bytes)
	for stream := range streams {
		left := bytes / int64(streams)
		for limit := repack.FirstPack(size, left, stream, streams); left > 0; limit = size {
			n := min(left, limit+frame.MaxStored-1)
			l.packs, left, l.sent = append(l.packs, repack.Usage{Bytes: n, LiveBytes: n, Pages: n / pageSize, LivePages: n / pageSize}), left-n, l.sent+n
		}
	}
}

func (l *packModel) giveUp(given []int) (bytes int64) {
	for _, n := range given {
		bytes, l.packs[n].LiveBytes = bytes+l.packs[n].LiveBytes, 0
	}
	l.packs = slices.DeleteFunc(l.packs, func(p repack.Usage) bool { return p.LiveBytes == 0 })
	return bytes
}

func (l *packModel) push(t *testing.T, changed int64) {
	changed += l.giveUp(repack.Fold(l.packs))
	l.send(changed, formatLimits.Streams(changed/pageSize))
	for range maxRounds {
		given, streams, err := formatLimits.Plan(l.packs)
		testenv.Must(t, err)
		if len(given) == 0 {
			return
		}
		l.send(l.giveUp(given), streams)
	}
	t.Fatalf("repacking does not end: %v", l.packs)
}

func TestLimitsHoldUpTo128GiB(t *testing.T) {
	for _, size := range []int64{64 * mib, 2 << 30, 16 << 30, 128 << 30} {
		// Each cycle rewrites up to this share, of every pack or of a few.
		for seed, share := range []float64{1e-6, 1e-4, 1e-2, 0.3} {
			random, l := rand.New(rand.NewPCG(uint64(seed), 0)), &packModel{}
			l.push(t, size)
			var changedInAll int64
			for cycle := range 2000 {
				changed, few := int64(0), random.IntN(2) == 0
				for n := range l.packs {
					if p := &l.packs[n]; !few || random.IntN(10) == 0 {
						dead := min(int64(float64(p.LiveBytes)*share*random.Float64())+pageSize, p.LiveBytes)
						changed, p.LiveBytes, p.LivePages = changed+dead, p.LiveBytes-dead, (p.LiveBytes-dead)/pageSize
					}
				}
				l.push(t, changed)
				changedInAll += changed
				sum, largest := repack.Sum(l.packs), slices.MaxFunc(l.packs, func(a, b repack.Usage) int { return int(a.Bytes - b.Bytes) })
				if len(l.packs)+maxMaps > maxLayers || largest.Bytes > maxBlob || 2*sum.Bytes > 3*sum.LiveBytes || sum.Pages > repack.MaxStoredPages(sum.LivePages) {
					t.Fatalf("%d bytes, share %g, cycle %d: %d packs of up to %d bytes, %+v", size, share, cycle, len(l.packs), largest.Bytes, sum)
				}
			}
			if again := l.sent - size - changedInAll; again > 8*changedInAll+2000*mib/2 {
				t.Errorf("%d bytes, share %g: repacking sent %d MiB for %d MiB of changes", size, share, again>>20, changedInAll>>20)
			}
		}
	}
}

func TestTheLargestManifestIsFarBelowAMebibyte(t *testing.T) {
	blob := pageindex.Blob{Digest: v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%064d", 0)}, Size: maxBlob}
	c := describe(Snapshot{}, maxPages, []pageindex.Blob{blob, blob}, slices.Repeat([]pageindex.Pack{{Blob: blob, Pages: 1}}, formatLimits.Packs))
	if manifest := c.manifest(blob); len(manifest.Layers) != 100 || len(testenv.Value(json.Marshal(manifest))(t)) > 32<<10 {
		t.Errorf("it has %d layers", len(manifest.Layers))
	}
}
