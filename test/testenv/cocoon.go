package testenv

import (
	"encoding/json"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Foreign is an artifact in a registry that another tool has pushed.
type Foreign struct {
	t        testing.TB
	ref      name.Reference
	manifest []byte
}

// RawManifest implements remote.Taggable.
func (f Foreign) RawManifest() ([]byte, error) { return f.manifest, nil }

// MediaType returns the media type of the manifest.
func (Foreign) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

// PushCocoonSnapshot pushes an artifact with the media types of a vk-cocoon snapshot, and with dummy content.
func PushCocoonSnapshot(t testing.TB, reference string) Foreign {
	const prefix = "application/vnd.cocoonstack."
	f := Foreign{t: t, ref: Value(name.ParseReference(reference))(t)}
	blob := func(kind types.MediaType, content string) v1.Descriptor {
		layer := static.NewLayer([]byte(content), prefix+kind)
		Must(t, remote.WriteLayer(f.ref.Context(), layer))
		return v1.Descriptor{MediaType: prefix + kind, Digest: Value(layer.Digest())(t), Size: int64(len(content))}
	}
	f.manifest = Value(json.Marshal(v1.Manifest{
		SchemaVersion: 2, MediaType: types.OCIManifestSchema1, ArtifactType: prefix + "snapshot.v1+json",
		Config: blob("snapshot.config.v1+json", `{"schemaVersion":"v1"}`), Layers: []v1.Descriptor{blob("vm.memory", "memory")},
	}))(t)
	Must(t, remote.Put(f.ref, f))
	return f
}

// WantUnchanged fails the test unless the tag still names this artifact.
func (f Foreign) WantUnchanged() {
	f.t.Helper()
	if now := Value(remote.Get(f.ref))(f.t); string(now.Manifest) != string(f.manifest) {
		f.t.Errorf("%s now holds %s", f.ref, now.Manifest)
	}
}
