package snapshot

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

const (
	// Version 3 adds the table at the end of a pack, the packs of base files, and the frames to fetch first.
	oldestVersion, artifactVersion = 2, 3

	artifactType = "application/vnd.torpor.snapshot.v3+json"
	configType   = "application/vnd.torpor.snapshot.config.v3+json"
	mapType      = "application/vnd.torpor.map.v2"
	packType     = "application/vnd.torpor.pack.v3"
	// plainPackType is that of a pack without a table.
	plainPackType = "application/vnd.torpor.pack.v2"

	// These annotations repeat the config's ID and writer, so that a tag whose config blob is lost
	// still has a known owner.
	idAnnotation     = "torpor.vm/snapshot-id"
	writerAnnotation = "torpor.vm/snapshot-writer"

	pageSize   = pagemap.PageSize
	framePages = frame.MaxData / pageSize

	maxLayers = 100
	maxMaps   = 2
	maxBlob   = 2 << 30
	// maxPages limits a snapshot to 1 TiB of non-zero pages.
	maxPages = 1 << 28
	// maxAmendment limits the size of an amendment to the page map. Beyond it, a push sends a new
	// whole map.
	maxAmendment = 384 << 10
)

func typeOf(version int) string {
	return fmt.Sprintf("application/vnd.torpor.snapshot.v%d+json", version)
}

// formatLimits are the limits on packs. A pack ends only after its frames and its table have reached
// MaxBytes, so that leaves room for one more frame.
var formatLimits = repack.Limits{Packs: maxLayers - maxMaps, MinBytes: 32 << 20, MaxBytes: maxBlob - 2*frame.MaxStored, StreamPages: 48 << 20 / pageSize}

// maxRuns returns how many runs a snapshot's maps may have in total.
func maxRuns(pages int64) int64 { return 2*pages + 1<<16 }

// config is the config blob of an artifact. With encryption, only the fields that identify the
// snapshot are in the clear, so that lineage can be checked without a key. The complete config is then
// in Sealed.
type config struct {
	Snapshot
	Key    string `json:"key,omitempty"`
	Sealed []byte `json:"sealed,omitempty"`

	// Pages is the number of non-zero pages in the files.
	Pages int64 `json:"pages,omitempty"`
	// Layers repeats the manifest's list of layers, because encryption does not authenticate the
	// manifest. Maps come first.
	Layers []layer `json:"layers,omitempty"`
	// Prefetch lists the frames that a guest needs first.
	Prefetch []span `json:"prefetch,omitempty"`
}

// layer describes a pack if it has pages, and otherwise a map.
type layer struct {
	Digest v1.Hash         `json:"digest"`
	Size   int64           `json:"size"`
	First  uint64          `json:"first,omitempty"`
	Pages  int64           `json:"pieces,omitempty"`
	Table  pageindex.Table `json:"table,omitzero"`
	Base   string          `json:"base,omitempty"`
}

func layerOf(p pageindex.Pack) layer {
	return layer{p.Digest, p.Size, p.First, p.Pages, p.Table, p.Base}
}

func (l layer) pack(key string) pageindex.Pack {
	return pageindex.Pack{Blob: pageindex.Blob{Digest: l.Digest, Size: l.Size, Key: key}, First: l.First, Pages: l.Pages, Table: l.Table, Base: l.Base}
}

var baseID = regexp.MustCompile(`^[0-9a-f]{32}$`)

// checkPack validates what a pack has beyond those of version 2.
func (l layer) checkPack() error {
	switch {
	case l.Pages <= 0, l.Table.Size < 0, l.Table.Size >= l.Size, l.Table.Size > frame.MaxTableBytes(l.Pages/framePages+1):
		return errors.New("has a table of the wrong size")
	case l.Base != "" && (!baseID.MatchString(l.Base) || l.Table.Size == 0 || l.Pages%framePages != 0):
		return errors.New("is no valid part of a base file")
	default:
		return nil
	}
}

func (l layer) descriptor() v1.Descriptor {
	d := v1.Descriptor{MediaType: packType, Digest: l.Digest, Size: l.Size}
	if l.Pages == 0 {
		d.MediaType = mapType
	} else if l.Table.Size == 0 {
		d.MediaType = plainPackType
	}
	return d
}

func describe(s Snapshot, pages int64, maps []pageindex.Blob, packs []pageindex.Pack) config {
	c := config{Snapshot: s, Pages: pages}
	c.Version = artifactVersion
	for _, m := range maps {
		c.Layers = append(c.Layers, layer{Digest: m.Digest, Size: m.Size})
	}
	for _, p := range layout.NewPacks(packs) {
		c.Layers = append(c.Layers, layerOf(p))
	}
	return c
}

func (c config) manifest(blob pageindex.Blob) v1.Manifest {
	m := v1.Manifest{
		SchemaVersion: 2, MediaType: types.OCIManifestSchema1, ArtifactType: artifactType,
		Config:      v1.Descriptor{MediaType: configType, Digest: blob.Digest, Size: blob.Size},
		Annotations: map[string]string{"org.opencontainers.image.created": c.Created.Format(time.RFC3339), idAnnotation: c.ID, writerAnnotation: c.Writer},
	}
	for _, l := range c.Layers {
		m.Layers = append(m.Layers, l.descriptor())
	}
	return m
}

// seal returns the JSON of c, and the bytes to store for that. They are encrypted unless key is the zero Key.
func (c config) seal(key keyring.Key) (plain, stored []byte, err error) {
	plain, err = json.Marshal(c)
	stored = plain
	if err == nil && key.ID != "" {
		var sealed bytes.Buffer
		if err := frame.Write(&sealed, key.ForConfig(), bytes.NewReader(plain)); err != nil {
			return nil, nil, err
		}
		stored, err = json.Marshal(config{Snapshot: Snapshot{Version: c.Version, ID: c.ID, Writer: c.Writer, Created: c.Created}, Key: key.ID, Sealed: sealed.Bytes()})
	}
	if max(len(plain), len(stored)) > maxDescription {
		return nil, nil, fmt.Errorf("the snapshot's description is larger than %d MiB", maxDescription>>20)
	}
	return plain, stored, err
}

func (c config) unseal(key keyring.Key) (config, error) {
	if key.ID == "" {
		return c, nil
	}
	frames, err := frame.NewReader(bytes.NewReader(c.Sealed), key.ForConfig())
	if err != nil {
		return c, err
	}
	plain, err := io.ReadAll(io.LimitReader(frames, maxDescription))
	if err != nil {
		return c, err
	}
	inner, err := durable.Decode[config](plain, artifactVersion)
	if err == nil && (inner.ID != c.ID || inner.Writer != c.Writer) {
		err = errors.New("its id or writer was changed")
	}
	return inner, err
}

// Stored is a snapshot in a registry.
type Stored struct {
	Snapshot
	// Digest is the digest of the snapshot's manifest.
	Digest string
	// Bytes is the total size of its layers, and Layers is their number.
	Bytes  int64
	Layers int
	// Format is the artifact's version.
	Format int
	// DataBytes is the total size of its non-zero pages.
	DataBytes int64
	// Key is the ID of the key that encrypts it, if any.
	Key string

	key      keyring.Key
	manifest v1.Manifest
	prefetch []span
	layers   []pageindex.Blob
	// packs describes the layers that follow the maps.
	packs layout.Packs
}

func (s Stored) maps() []pageindex.Blob { return s.layers[:len(s.layers)-len(s.packs)] }

func (h head) open(ring keyring.Ring) (Stored, error) {
	key, err := ring.Find(h.config.Key)
	if err != nil {
		return Stored{}, err
	}
	h.config, err = h.config.unseal(key)
	if err != nil {
		return Stored{}, fmt.Errorf("its description: %w", err)
	}
	return h.check(key)
}

// check validates the manifest and the decrypted config. That limits the work which the layers can
// cause, before any is fetched.
func (h head) check(key keyring.Key) (Stored, error) {
	c := h.config
	s := Stored{
		Snapshot: c.Snapshot, Digest: h.digest, Layers: len(h.manifest.Layers), Format: c.Version, Key: key.ID,
		key: key, manifest: h.manifest, prefetch: c.Prefetch,
	}
	s.Version = version
	err := s.check()
	switch {
	case err != nil:
	case typeOf(s.Format) != h.manifest.ArtifactType:
		err = errors.New("its description is not of its manifest's version")
	default:
		err = s.takeLayers(c, h.manifest.Layers)
	}
	for _, l := range s.layers {
		s.Bytes += l.Size
	}
	return s, err
}

func (s *Stored) takeLayers(c config, listed []v1.Descriptor) error {
	if len(listed) > maxLayers {
		return fmt.Errorf("it has %d layers, and may have %d", len(listed), maxLayers)
	}
	if !slices.EqualFunc(c.Layers, listed, func(l layer, d v1.Descriptor) bool {
		return l.Digest == d.Digest && l.Size == d.Size && l.descriptor().MediaType == d.MediaType
	}) {
		return errors.New("its manifest lists layers of the wrong type, size or digest for its description")
	}
	room := int64(0)
	for _, file := range s.Files {
		room += (file.Size + pageSize - 1) / pageSize
	}
	if c.Pages < 0 || c.Pages > min(room, maxPages) {
		return fmt.Errorf("it claims %d pages, and may have %d", c.Pages, min(room, maxPages))
	}
	s.DataBytes = c.Pages * pageSize

	next, storedPages := uint64(pagemap.Zero+1), int64(0)
	for n, l := range c.Layers {
		blob := pageindex.Blob{Digest: l.Digest, Size: l.Size, Key: s.Key}
		switch {
		case l.Digest.Algorithm != "sha256" || slices.Contains(s.layers, blob):
			return fmt.Errorf("layer %d has no SHA-256 digest of its own", n)
		case l.Size < frame.SaltSize || l.Size > maxBlob:
			return fmt.Errorf("layer %d has %d bytes, and may have up to %d GiB", n, l.Size, maxBlob>>30)
		case l.Pages == 0 && (n >= maxMaps || len(s.packs) > 0), l.Pages != 0 && n == 0:
			return errors.New("its layers are not one or two maps and then packs")
		case l.Pages == 0:
		case l.Pages < 0 || l.Pages > repack.MaxStoredPages(c.Pages)-storedPages:
			return fmt.Errorf("its packs hold far more stored pages than its %d pages need", c.Pages)
		case l.First < next || l.First >= pagemap.Limit:
			return fmt.Errorf("the stored pages of layer %d are out of order or out of range", n)
		default:
			if err := l.checkPack(); err != nil {
				return fmt.Errorf("layer %d %w", n, err)
			}
			s.packs = append(s.packs, l.pack(s.Key))
			next = l.First + uint64(l.Pages)
			storedPages += l.Pages
		}
		s.layers = append(s.layers, blob)
	}
	if len(s.layers) == 0 {
		return errors.New("it has no map")
	}
	return checkPrefetch(c.Prefetch, s.packs)
}
