package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/ledger"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

// maxRounds ends a push to a registry that keeps losing blobs.
const maxRounds = 6

// ErrNoRepository marks a push to a registry that does not create repositories by itself.
var ErrNoRepository = errors.New("the repository does not exist, and the registry creates none")

// push is one attempt. What it finishes is in the ledger for the next.
type push struct {
	local
	lineage  Lineage
	tag      string
	label    func(*v1.Manifest)
	requests int
	limits   repack.Limits
	book     *ledger.Ledger
	key      keyring.Key
	meter    *meter
	files    files
	pages    []ledger.Page
	// origin is another repository that has the ledger's blobs, if there is one.
	origin *name.Repository

	session *registry.Session
	layout  *layout.Layout
	// taken are all the ledger's packs, and used those that the snapshot needs.
	taken []ledger.Pack
	used  []usedPack
}

type usedPack struct {
	ledger.Pack
	usage repack.Usage
}

// Push uploads what the registry lacks of the snapshot in dir, and then moves the
// VM's tag to it. It seals the snapshot even if the registry is down.
func (r *Remote) Push(ctx context.Context, vm, dir string, lineage Lineage) (Stored, error) {
	stored, err := r.push(ctx, vm, dir, lineage)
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

func (r *Remote) push(ctx context.Context, vm, dir string, lineage Lineage) (stored Stored, err error) {
	ref, err := r.parse(vm)
	if err != nil {
		return stored, err
	}
	p := &push{lineage: lineage, tag: r.tagOf(vm), requests: r.requests, limits: r.limits, meter: &meter{report: r.caller.Progress}}
	p.label = func(manifest *v1.Manifest) { r.label(manifest, vm) }
	if p.local, err = openLocal(dir); err != nil {
		return stored, err
	}
	if p.book, err = ledger.Open(dir); err != nil {
		return stored, err
	}
	free, err := p.readIndex(ctx)
	if err != nil {
		return stored, err
	}
	defer free()
	if len(p.pages) > maxPages {
		return stored, fmt.Errorf("it has %d GiB of pages that are not zero, and may have %d", len(p.pages)*pageSize>>30, maxPages*pageSize>>30)
	}
	ring, err := keyring.Read(r.keyFile)
	if err != nil {
		return stored, err
	}
	p.key = ring[0]
	if p.files, err = openFiles(dir, p.Files, os.O_RDONLY); err != nil {
		return stored, err
	}
	defer p.files.close()

	var scopes []string
	if from, err := name.NewRepository(p.book.Origin()); err == nil && from.RegistryStr() == ref.Context().RegistryStr() && from.Name() != ref.Context().Name() {
		p.origin, scopes = &from, []string{from.Scope(transport.PullScope)}
	}
	err = r.use(ctx, vm, transport.PushScope, func(s *registry.Session) (err error) {
		p.session = s
		stored, err = p.run(ctx)
		return err
	}, scopes...)
	return stored, err
}

// readIndex makes the index unless it is there and whole.
func (p *push) readIndex(ctx context.Context) (free func(), err error) {
	if p.seal == Sealed {
		if p.pages, free, err = p.book.Index(p.ID); !errors.Is(err, ledger.ErrAbsent) {
			return free, err
		}
	}
	if err := p.index(ctx, p.book, p.meter); err != nil {
		return nil, err
	}
	p.pages, free, err = p.book.Index(p.ID)
	return free, err
}

func (p *push) run(ctx context.Context) (Stored, error) {
	// The tag is asked about now to save the upload's cost, and later because that takes long.
	var held []ledger.Pack
	var preparing errgroup.Group
	preparing.Go(func() (err error) {
		if err = p.lineage.mayReplace(ctx, p.session, p.tag); err == nil {
			held, err = p.findPacks(ctx)
		}
		return err
	})
	var err error
	if p.layout, err = layout.New(p.book.Scratch(), p.pages); err == nil {
		defer p.layout.Close()
	}
	if err := cmp.Or(preparing.Wait(), err); err != nil {
		return Stored{}, err
	}
	if err := p.reuse(held); err != nil {
		return Stored{}, err
	}

	phase, changed := Sending, p.layout.Unplaced
	if changed > 0 {
		p.giveUp(repack.Fold(p.usage()))
	}
	streams := p.limits.Streams(p.layout.Unplaced)
	for range maxRounds {
		if err := p.sendPacks(ctx, phase, streams, changed); err != nil {
			return Stored{}, err
		}
		var given []int
		if given, streams, err = p.limits.Plan(p.usage()); err != nil {
			return Stored{}, err
		}
		if phase, changed = Repacking, 0; len(given) > 0 {
			p.giveUp(given)
			continue
		}
		if stored, err := p.publish(ctx); !errors.Is(err, errLost) {
			return stored, err
		}
		phase = Sending
	}
	if phase == Repacking {
		return Stored{}, fmt.Errorf("it does not fit %d packs yet", p.limits.Packs)
	}
	return Stored{}, fmt.Errorf("%w, %d times over", errLost, maxRounds)
}

// holds reports whether a blob from the ledger can be part of the snapshot.
func (p *push) holds(ctx context.Context, b ledger.Blob) (bool, error) {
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

func blobsOf(packs []ledger.Pack) (blobs []ledger.Blob) {
	for _, pack := range packs {
		blobs = append(blobs, pack.Blob)
	}
	return blobs
}

// findPacks returns those that the ledger knows and the repository has.
func (p *push) findPacks(ctx context.Context) (held []ledger.Pack, err error) {
	if p.taken, err = p.book.Packs(); err != nil {
		return nil, err
	}
	lost, err := lacking(ctx, p.requests, blobsOf(p.taken), func(b ledger.Blob) (bool, error) { return p.holds(ctx, b) })
	if err != nil {
		return nil, err
	}
	p.taken = slices.DeleteFunc(p.taken, func(pack ledger.Pack) bool { return slices.Contains(lost, pack.Blob) })
	return p.taken, p.book.Retain(p.taken)
}

// reuse prefers newer packs, which an interrupted repack made to replace older ones.
func (p *push) reuse(held []ledger.Pack) error {
	p.used = nil
	for _, pack := range held {
		err := p.book.Pieces(pack, func(pieces []ledger.Piece) {
			if usage := p.layout.Offer(pack, pieces); usage.LivePieces > 0 {
				p.used = append(p.used, usedPack{pack, usage})
			}
		})
		if err != nil && !errors.Is(err, ledger.ErrAbsent) {
			return err
		}
	}
	repeats := p.layout.Repeats(p.packs())
	for n, pack := range p.used {
		p.used[n].usage.Repeats = repeats[pack.First]
	}
	return nil
}

func (p *push) usage() (all []repack.Usage) {
	for _, pack := range p.used {
		all = append(all, pack.usage)
	}
	return all
}

func (p *push) packs() (all []ledger.Pack) {
	for _, pack := range p.used {
		all = append(all, pack.Pack)
	}
	return all
}

// giveUp leaves the pieces of the used packs at the given positions to be sent again.
func (p *push) giveUp(positions []int) {
	var given []ledger.Pack
	for _, n := range slices.Backward(slices.Sorted(slices.Values(positions))) {
		given, p.used = append(given, p.used[n].Pack), slices.Delete(p.used, n, n+1)
	}
	p.layout.Withdraw(given)
}

var errLost = errors.New("the registry lost a blob that it had taken")

// publish moves the tag, or gives up the packs that the registry has lost and returns errLost.
func (p *push) publish(ctx context.Context) (Stored, error) {
	maps, err := p.sendMaps(ctx)
	if err != nil {
		return Stored{}, err
	}
	h := head{config: describe(p.Snapshot, int64(len(p.pages)), maps, p.packs())}
	described, err := p.sendConfig(ctx, h.config)
	if err != nil {
		return Stored{}, err
	}
	h.manifest = h.config.manifest(described)
	p.label(&h.manifest)
	// What this release could not pull must not take the tag.
	stored, err := h.check(p.key)
	if err != nil {
		return Stored{}, err
	}

	var lost []ledger.Blob
	var asking errgroup.Group
	asking.Go(func() error { return p.lineage.mayReplace(ctx, p.session, p.tag) })
	asking.Go(func() (err error) {
		has := func(b ledger.Blob) (bool, error) { return p.session.Has(ctx, b.Digest, b.Size) }
		lost, err = lacking(ctx, p.requests, slices.Concat(blobsOf(p.packs()), maps, []ledger.Blob{described}), has)
		return err
	})
	if err := asking.Wait(); err != nil {
		return Stored{}, err
	}
	if len(lost) > 0 {
		var positions []int
		for n, pack := range p.used {
			if slices.Contains(lost, pack.Blob) {
				positions = append(positions, n)
			}
		}
		p.giveUp(positions)
		return Stored{}, errLost
	}

	raw, err := moveTag(ctx, p.session, p.tag, h.manifest)
	if registry.LacksBlob(err) {
		return Stored{}, errLost
	} else if err != nil {
		return Stored{}, err
	}
	p.meter.add(Progress{Moved: int64(len(raw))})
	digest, err := partial.Digest(raw)
	stored.Digest = digest.String()
	return stored, errors.Join(err, p.book.Retain(p.packs()), p.book.SetOrigin(p.session.Repository.Name()))
}
