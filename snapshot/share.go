package snapshot

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
)

// A pointer says which repository last got the packs of a base file. It is a manifest with no blob of its own, so it
// keeps nothing from the registry's garbage collector. Whatever goes wrong with one only makes a first push larger.
const (
	// pointersName takes the place of a VM's name. No VM's snapshot has the tag of a pointer.
	pointersName      = "torpor-bases"
	pointerType       = "application/vnd.torpor.base.v1+json"
	pointerAnnotation = "torpor.vm/base"
	pointerVersion    = 1
)

type pointer struct {
	Version int `json:"version"`
	// Base is the ID of the base, and Name that of the VM whose repository has its packs.
	Base   string  `json:"base"`
	Name   string  `json:"name"`
	Layers []layer `json:"layers"`
}

// sharedBase is a base file of the snapshot that is being pushed.
type sharedBase struct {
	Base
	// known is what the registry has said of it, if anything.
	known pointer
	// packs are those that the push may use.
	packs []pageindex.Pack
}

func (p *push) pointers(base Base) *Remote { return p.remote.At("base-" + p.key.Blind(base.id())) }

// findBases is for a first push. It reads the pointers, and returns the further scopes that mounting their packs takes.
func (p *push) findBases(ctx context.Context) (scopes []string) {
	if p.remote.caller.Bases == nil || p.index.HasPacks(p.key.ID) {
		return nil
	}
	for _, base := range p.remote.caller.Bases(p.Snapshot) {
		p.bases = append(p.bases, sharedBase{Base: base})
	}
	// A shared blob may be the very one that was found damaged.
	if p.index.Forgotten() {
		return nil
	}
	var reading errgroup.Group
	for n := range p.bases {
		reading.Go(func() (err error) {
			p.bases[n].known, err = p.readPointer(ctx, p.bases[n].Base)
			return err
		})
	}
	_ = reading.Wait() // A base without a pointer is uploaded.
	for _, base := range p.bases {
		if access, err := p.remote.access(base.known.Name, transport.PullScope); err == nil {
			scopes = append(scopes, access.Scopes...)
		}
	}
	return scopes
}

func (p *push) readPointer(ctx context.Context, base Base) (found pointer, err error) {
	pointers := p.pointers(base)
	err = pointers.use(ctx, pointersName, transport.PullScope, func(s *registry.Session) error {
		got, err := remote.Get(s.Repository.Tag(pointers.tagOf(pointersName)), s.Options(ctx)...)
		if err != nil {
			return err
		}
		var manifest struct{ Annotations map[string]json.RawMessage }
		var sealed []byte
		if err := errors.Join(json.Unmarshal(got.Manifest, &manifest), json.Unmarshal(manifest.Annotations[pointerAnnotation], &sealed)); err != nil {
			return err
		}
		frames, err := frame.NewReader(bytes.NewReader(sealed), p.key.ForConfig())
		if err != nil {
			return err
		}
		plain, err := io.ReadAll(io.LimitReader(frames, maxDescription))
		if err == nil {
			found, err = durable.Decode[pointer](plain, pointerVersion)
		}
		return err
	})
	if err != nil || found.Base != base.id() || len(found.Layers) > maxLayers {
		return pointer{}, err
	}
	return found, nil
}

// shareBases makes the packs of each base available to the push, by mounting them or else by uploading them.
func (p *push) shareBases(ctx context.Context) error {
	for n := range p.bases {
		base := &p.bases[n]
		f, err := os.Open(base.Path)
		if err != nil {
			continue // Its pages are sent as any others.
		}
		base.packs, err = p.mountBase(ctx, base.known, f)
		if err != nil {
			base.packs, err = p.sendBase(ctx, base.Base, f)
		}
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (p *push) mountBase(ctx context.Context, known pointer, f *os.File) (packs []pageindex.Pack, err error) {
	from, err := p.remote.parse(known.Name)
	if err != nil {
		return nil, err
	}
	before, frames, matched := len(p.taken), int64(0), 0
	for _, l := range known.Layers {
		pack, more, err := p.mountPack(ctx, from.Context(), l, f)
		if err != nil {
			matched = 0
			break
		}
		p.taken, frames, matched = append(p.taken, pack), frames+pack.Pages/framePages, matched+more
	}
	if int64(matched) <= frames/2 {
		p.taken = p.taken[:before]
		return nil, errors.Join(errOtherBase, p.index.Retain(p.taken))
	}
	return p.taken[before:len(p.taken):len(p.taken)], nil
}

func (p *push) mountPack(ctx context.Context, from name.Repository, l layer, f *os.File) (pageindex.Pack, int, error) {
	pack := l.pack(p.key.ID)
	if err := l.checkPack(); err != nil || l.Base == "" || l.Pages > maxPages {
		return pack, 0, errors.Join(errOtherBase, err)
	}
	if mounted, err := p.session.Mount(ctx, from, l.Digest, l.Size); !mounted {
		return pack, 0, errors.Join(fmt.Errorf("%s is not in %s", l.Digest, from), err)
	}
	return p.adoptBase(ctx, pack, f)
}

// announceBases points other VMs to this one's repository, which has just got its tag, and so keeps the packs for longest.
func (p *push) announceBases(ctx context.Context, vm string) {
	var writing errgroup.Group
	for _, base := range p.bases {
		next := pointer{Version: pointerVersion, Base: base.id(), Name: vm}
		used := layout.NewPacks(p.packs())
		for _, pack := range base.packs {
			if n, in := used.Find(pack.First); in && used[n].Blob == pack.Blob {
				next.Layers = append(next.Layers, layerOf(pack))
			}
		}
		if len(next.Layers) > 0 {
			writing.Go(func() error { return p.writePointer(ctx, base.Base, next) })
		}
	}
	_ = writing.Wait() // The next VM then uploads the base itself.
}

func (p *push) writePointer(ctx context.Context, base Base, next pointer) error {
	plain, err := json.Marshal(next)
	if err != nil {
		return err
	}
	var sealed bytes.Buffer
	if err := frame.Write(&sealed, p.key.ForConfig(), bytes.NewReader(plain)); err != nil {
		return err
	}
	pointers := p.pointers(base)
	return pointers.use(ctx, pointersName, transport.PushScope, func(s *registry.Session) error {
		empty, err := uploadEmpty(ctx, s)
		if err != nil {
			return err
		}
		_, err = moveTag(ctx, s, pointers.tagOf(pointersName), v1.Manifest{
			SchemaVersion: 2, MediaType: types.OCIManifestSchema1, ArtifactType: pointerType, Config: empty, Layers: []v1.Descriptor{empty},
			Annotations: map[string]string{pointerAnnotation: base64.StdEncoding.EncodeToString(sealed.Bytes())},
		})
		return err
	})
}
