package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

// maxRounds limits the attempts of a push to a registry that keeps losing blobs.
const maxRounds = 6

// ErrNoRepository marks a push to a registry that does not create repositories by itself.
var ErrNoRepository = errors.New("the repository does not exist, and the registry creates none")

// push is one attempt to upload a snapshot. It records each finished blob in the page index, so that
// the next attempt can reuse it.
type push struct {
	local
	remote   *Remote
	lineage  Lineage
	tag      string
	label    func(*v1.Manifest)
	requests int
	limits   repack.Limits
	index    *pageindex.Index
	key      keyring.Key
	meter    *meter
	files    files
	pages    []pageindex.Page
	// hot has the places that the guest needs first.
	hot []layout.Range
	// bases is empty unless this is a first push.
	bases []sharedBase
	// origin is another repository that has the blobs in the page index, if there is one. They are
	// mounted from there.
	origin *name.Repository
	// capture is nil unless the files are in use. The push then moves no tag if precopy is true, or once it has been overtaken by the guest.
	capture   *Capture
	precopy   bool
	overtaken atomic.Bool

	session *registry.Session
	layout  *layout.Layout
	// taken lists all packs in the page index, and used lists those that this snapshot needs.
	taken []pageindex.Pack
	used  []usedPack
}

type usedPack struct {
	pageindex.Pack
	usage repack.Usage
}

// Push uploads the parts of the snapshot in dir that the registry lacks, and then moves the VM's tag
// to it. It seals the snapshot even if the registry is down.
func (r *Remote) Push(ctx context.Context, vm, dir string, lineage Lineage) (Stored, error) {
	return r.pushFrom(ctx, vm, lineage, func(p *push) (free func(), err error) {
		if p.local, err = openLocal(dir); err != nil {
			return nil, err
		}
		if p.index, err = pageindex.Open(dir); err != nil {
			return nil, err
		}
		if p.files, err = openFiles(dir, p.Files); err != nil {
			return nil, err
		}
		return p.readIndex(ctx)
	})
}

// opener gives a push its snapshot, index, files and pages. Those pages are valid until free is called.
type opener func(*push) (free func(), err error)

func (r *Remote) pushFrom(ctx context.Context, vm string, lineage Lineage, open opener) (Stored, error) {
	stored, err := r.push(ctx, vm, lineage, open)
	if registry.LacksRepository(err) {
		advice := "create it"
		if r.layout != SingleRepository {
			advice += ", or keep all VMs in one with --registry-layout=single"
		}
		err = fmt.Errorf("%w; %s: %w", ErrNoRepository, advice, err)
	}
	if err != nil {
		return Stored{}, fmt.Errorf("push %s: %w", r.Reference(vm), err)
	}
	return stored, nil
}

func (r *Remote) push(ctx context.Context, vm string, lineage Lineage, open opener) (stored Stored, err error) {
	ref, err := r.parse(vm)
	if err != nil {
		return stored, err
	}
	p := &push{remote: r, lineage: lineage, tag: r.tagOf(vm), requests: r.requests, limits: r.limits, meter: &meter{report: r.caller.Progress}}
	p.label = func(manifest *v1.Manifest) { r.label(manifest, vm) }
	free, err := open(p)
	defer p.files.close()
	if err != nil {
		return stored, err
	}
	defer free()
	if len(p.pages) > maxPages {
		return stored, fmt.Errorf("it has %d GiB of pages that are not zero, and may have %d", len(p.pages)*pageSize>>30, maxPages*pageSize>>30)
	}
	ring, err := r.keyring(ctx)
	if err != nil {
		return stored, err
	}
	p.key = ring[0]

	p.hot = p.hotRanges()
	scopes := p.findBases(ctx)
	if from, err := name.NewRepository(p.index.Origin()); err == nil && from.RegistryStr() == ref.Context().RegistryStr() && from.Name() != ref.Context().Name() {
		p.origin, scopes = &from, append(scopes, from.Scope(transport.PullScope))
	}
	err = r.use(ctx, vm, transport.PushScope, func(s *registry.Session) (err error) {
		p.session = s
		stored, err = p.run(ctx)
		return err
	}, scopes...)
	if err == nil {
		p.announceBases(ctx, vm)
	}
	return stored, err
}

// readIndex loads the snapshot's pages from the page index. It scans the files first if the index is
// missing, damaged or out of date.
func (p *push) readIndex(ctx context.Context) (free func(), err error) {
	if p.seal == Sealed {
		p.pages, free, err = p.index.Pages(p.ID)
		if !errors.Is(err, pageindex.ErrAbsent) {
			return free, err
		}
	}
	if err := p.buildIndex(ctx, p.index, p.meter); err != nil {
		return nil, err
	}
	p.pages, free, err = p.index.Pages(p.ID)
	return free, err
}

func (p *push) run(ctx context.Context) (Stored, error) {
	// Check the tag now, to avoid a useless upload. publish checks it again, because the upload can
	// take long.
	var checking errgroup.Group
	checking.Go(func() error { return p.lineage.mayReplace(ctx, p.session, p.tag) })
	found := p.findPacks(ctx)
	err := cmp.Or(checking.Wait(), found)
	if err == nil && len(p.taken) == 0 {
		err = p.shareBases(ctx)
	}
	if err != nil {
		return Stored{}, err
	}
	p.layout, err = layout.New(p.index.Scratch(), p.pages)
	if err != nil {
		return Stored{}, err
	}
	defer p.layout.Close()
	if err := p.reuse(); err != nil {
		return Stored{}, err
	}

	// A snapshot that has changed also leaves the packs of version 2 behind, which keep it from being pulled lazily.
	phase, changed := Sending, p.layout.Unplaced
	if changed > 0 {
		err = p.giveUpWhere(func(pack usedPack) bool { return pack.Table.Size == 0 })
		if err := cmp.Or(err, p.giveUp(repack.Fold(p.usage()))); err != nil {
			return Stored{}, err
		}
	}
	streams := p.limits.Streams(p.layout.Unplaced)
	for range maxRounds {
		if err := p.sendPacks(ctx, phase, streams, changed); err != nil {
			return Stored{}, err
		}
		var given []int
		given, streams, err = p.limits.Plan(p.usage())
		if err != nil {
			return Stored{}, err
		}
		phase, changed = Repacking, 0
		if len(given) > 0 {
			if err := p.giveUp(given); err != nil {
				return Stored{}, err
			}
			continue
		}
		if p.precopy {
			return Stored{}, p.index.Retain(p.packs())
		}
		if p.overtaken.Load() {
			return Stored{}, ErrOvertaken
		}
		if stored, err := p.publish(ctx); !errors.Is(err, errLost) {
			return stored, err
		}
		phase = Sending
	}
	if phase == Repacking {
		return Stored{}, fmt.Errorf("the snapshot does not fit in %d packs yet; the next push continues to repack it", p.limits.Packs)
	}
	return Stored{}, fmt.Errorf("%w, %d times in a row; check whether the registry's garbage collection removes new blobs", errLost, maxRounds)
}

// holds reports whether a blob from the page index can be reused. It must have the current key and be
// in the repository, or be mountable there.
func (p *push) holds(ctx context.Context, b pageindex.Blob) (bool, error) {
	if b.Key != p.key.ID {
		return false, nil
	}
	if p.origin != nil {
		if mounted, err := p.session.Mount(ctx, *p.origin, b.Digest, b.Size); !mounted {
			return false, err
		}
	}
	return p.session.Has(ctx, b.Digest, b.Size)
}

func blobsOf(packs []pageindex.Pack) (blobs []pageindex.Blob) {
	for _, pack := range packs {
		blobs = append(blobs, pack.Blob)
	}
	return blobs
}

// findPacks takes the packs in the page index that can be reused, and drops the others from it.
func (p *push) findPacks(ctx context.Context) (err error) {
	p.taken, err = p.index.Packs()
	if err != nil {
		return err
	}
	lost, err := lacking(ctx, p.requests, blobsOf(p.taken), func(b pageindex.Blob) (bool, error) { return p.holds(ctx, b) })
	if err != nil {
		return err
	}
	p.taken = slices.DeleteFunc(p.taken, func(pack pageindex.Pack) bool { return slices.Contains(lost, pack.Blob) })
	return p.index.Retain(p.taken)
}

// reuse assigns the snapshot's pages to existing packs. It prefers newer packs, because an interrupted
// repack wrote those to replace older ones.
func (p *push) reuse() error {
	var offers []*layout.Offer
	for _, pack := range p.taken {
		stored, free, err := p.index.PackPages(pack)
		if errors.Is(err, pageindex.ErrAbsent) {
			continue
		} else if err != nil {
			return err
		}
		defer free()
		offers = append(offers, &layout.Offer{Pack: pack, Stored: stored})
	}
	err := p.layout.Reuse(offers, p.index.LastMap(p.taken))
	p.used = nil
	for _, offer := range offers {
		if offer.Usage.LivePages > 0 {
			p.used = append(p.used, usedPack{offer.Pack, offer.Usage})
		}
	}
	return err
}

func (p *push) usage() (all []repack.Usage) {
	for _, pack := range p.used {
		all = append(all, pack.usage)
	}
	return all
}

func (p *push) packs() (all []pageindex.Pack) {
	for _, pack := range p.used {
		all = append(all, pack.Pack)
	}
	return all
}

// giveUp stops using the packs at the given positions in p.used. Their pages are then sent again.
func (p *push) giveUp(positions []int) error {
	var given []pageindex.Pack
	for _, n := range slices.Backward(slices.Sorted(slices.Values(positions))) {
		given = append(given, p.used[n].Pack)
		p.used = slices.Delete(p.used, n, n+1)
	}
	return p.layout.Withdraw(given)
}

func (p *push) giveUpWhere(unwanted func(usedPack) bool) error {
	var positions []int
	for n, pack := range p.used {
		if unwanted(pack) {
			positions = append(positions, n)
		}
	}
	return p.giveUp(positions)
}

var errLost = errors.New("the registry lost a blob that it had taken")

// publish uploads the maps and the config, and moves the tag. If the registry has lost a blob, it
// gives up the lost packs and returns errLost.
func (p *push) publish(ctx context.Context) (Stored, error) {
	maps, err := p.sendMaps(ctx)
	if err != nil {
		return Stored{}, err
	}
	h := head{config: describe(p.Snapshot, int64(len(p.pages)), maps, p.packs())}
	h.config.Prefetch = p.prefetchSpans(layout.NewPacks(p.packs()))
	described, err := p.sendConfig(ctx, h.config)
	if err != nil {
		return Stored{}, err
	}
	h.manifest = h.config.manifest(described)
	p.label(&h.manifest)
	// Never tag a snapshot that this release could not pull.
	stored, err := h.check(p.key)
	if err != nil {
		return Stored{}, err
	}

	var lost []pageindex.Blob
	var asking errgroup.Group
	// Without this map, the next push only takes longer.
	asking.Go(func() error { _ = p.index.KeepLastMap(p.packs(), p.layout.Runs()); return nil })
	asking.Go(func() error { return p.lineage.mayReplace(ctx, p.session, p.tag) })
	if confirm := p.lineage.Confirm; confirm != nil {
		asking.Go(func() error { return confirm(ctx) })
	}
	asking.Go(func() (err error) {
		has := func(b pageindex.Blob) (bool, error) { return p.session.Has(ctx, b.Digest, b.Size) }
		lost, err = lacking(ctx, p.requests, slices.Concat(blobsOf(p.packs()), maps, []pageindex.Blob{described}), has)
		return err
	})
	if err := asking.Wait(); err != nil {
		return Stored{}, err
	}
	if len(lost) > 0 {
		return Stored{}, cmp.Or(p.giveUpWhere(func(pack usedPack) bool { return slices.Contains(lost, pack.Blob) }), errLost)
	}

	raw, err := moveTag(ctx, p.session, p.tag, h.manifest)
	if registry.LacksBlob(err) {
		return Stored{}, errLost
	} else if err != nil {
		return Stored{}, err
	}
	p.meter.add(Progress{Moved: int64(len(raw))})
	stored.Digest = raw.digest()
	return stored, errors.Join(p.index.Retain(p.packs()), p.index.SetOrigin(p.session.Repository.Name()))
}
