package podconfig

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine/spec"
)

const (
	// maxFiles bounds the files of all of a container's mounts. Each counts as its name, its content and fileCost.
	maxFiles = 4 << 20
	fileCost = 64
	// defaultMode is the file mode that the API server gives a volume by default.
	defaultMode = 0o644
)

// mounts returns the container's mounts, except those whose files or subPath cannot be resolved. If v is nil, it
// also leaves out those with a subPathExpr. expires is when the first token in the returned mounts expires.
func (b builder) mounts(v *variables) (mounts []guest.Mount, expires time.Time, problems error) {
	room := maxFiles
	for _, at := range b.container.VolumeMounts {
		n := slices.IndexFunc(b.pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == at.Name })
		if n < 0 {
			continue // The API server refuses a mount without a volume.
		}
		mount := guest.Mount{Path: inRoot(at.MountPath), Volume: at.Name, SubPath: at.SubPath, ReadOnly: at.ReadOnly, Medium: guest.OfFiles}
		mount.Options, mount.Propagation = at.BindMountOptions, guest.Propagation(ptr.Deref(at.MountPropagation, ""))
		if at.SubPathExpr != "" {
			if v == nil {
				continue
			}
			mount.SubPath = v.expand(at.SubPathExpr)
			if !filepath.IsLocal(mount.SubPath) || variableReference.MatchString(mount.SubPath) {
				problems = errors.Join(problems, fmt.Errorf("the subPathExpr %.253q names a variable that is not set, or leads out of its volume", at.SubPathExpr))
				continue
			}
		}
		if s := b.pod.Spec.SecurityContext; s != nil && s.FSGroup != nil {
			mount.Group = uint32(*s.FSGroup)
		}
		var err error
		var until time.Time
		switch volume := b.pod.Spec.Volumes[n]; {
		case volume.EmptyDir != nil:
			describeEmptyDir(&mount, volume.EmptyDir)
		case volume.Image != nil:
			mount.Medium, mount.Image = guest.OfImage, image.Redact(strings.TrimSpace(volume.Image.Reference))
		case ClaimName(b.pod, volume) != "":
			b.describeClaim(&mount, volume)
		default:
			projected := Projection(volume)
			mount.Files, until, err = b.files(volume.Name, projected, mount.Group != 0)
			mount.Secret = projected != nil && slices.ContainsFunc(projected.Sources, func(s corev1.VolumeProjection) bool {
				return s.Secret != nil || s.ServiceAccountToken != nil || s.PodCertificate != nil
			})
		}
		size := 0
		for _, file := range mount.Files {
			size += len(file.Path) + len(file.Content) + fileCost
		}
		if err == nil && size > room {
			err = fmt.Errorf("with it, the container's volumes hold over %d MiB", maxFiles>>20)
		}
		if err != nil {
			problems = errors.Join(problems, wrap("the volume "+at.Name, err))
			continue
		}
		mounts = append(mounts, mount)
		room -= size
		expires = earlier(expires, until)
	}
	return append(mounts, b.devices()...), expires, problems
}

func inRoot(name string) string { return path.Clean("/" + name) }

// Media has the media of emptyDir volumes that a guest can provide.
var Media = map[corev1.StorageMedium]guest.Medium{
	corev1.StorageMediumDefault: guest.OnDisk, corev1.StorageMediumMemory: guest.InMemory,
	corev1.StorageMediumHugePages: guest.InHugePages, corev1.StorageMediumHugePagesPrefix + "2Mi": guest.InHugePages,
}

func describeEmptyDir(mount *guest.Mount, volume *corev1.EmptyDirVolumeSource) {
	mount.Medium = Media[volume.Medium]
	if volume.SizeLimit != nil {
		mount.Bytes = int64(min(volume.SizeLimit.AsApproximateFloat64(), spec.MaxDisk))
	}
	if volume.Mode != nil {
		mount.Mode = new(uint32(*volume.Mode) & 0o1777)
	}
}

// earlier returns the earlier of two times, where zero means never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// Projection returns a ConfigMap, Secret, downward API or projected volume in projected form. It returns nil for
// other kinds.
func Projection(v corev1.Volume) *corev1.ProjectedVolumeSource {
	one := func(mode *int32, user *int64, source corev1.VolumeProjection) *corev1.ProjectedVolumeSource {
		return &corev1.ProjectedVolumeSource{DefaultMode: mode, DefaultUser: user, Sources: []corev1.VolumeProjection{source}}
	}
	switch {
	case v.ConfigMap != nil:
		from := v.ConfigMap
		source := &corev1.ConfigMapProjection{LocalObjectReference: from.LocalObjectReference, Items: from.Items, Optional: from.Optional}
		return one(from.DefaultMode, from.DefaultUser, corev1.VolumeProjection{ConfigMap: source})
	case v.Secret != nil:
		from := v.Secret
		source := &corev1.SecretProjection{Items: from.Items, Optional: from.Optional}
		source.Name = from.SecretName
		return one(from.DefaultMode, from.DefaultUser, corev1.VolumeProjection{Secret: source})
	case v.DownwardAPI != nil:
		return one(v.DownwardAPI.DefaultMode, v.DownwardAPI.DefaultUser, corev1.VolumeProjection{DownwardAPI: &corev1.DownwardAPIProjection{Items: v.DownwardAPI.Items}})
	default:
		return v.Projected
	}
}

func (b builder) files(volumeName string, volume *corev1.ProjectedVolumeSource, shared bool) (files []guest.File, expires time.Time, problems error) {
	if volume == nil {
		return nil, expires, errors.New("its kind is not supported")
	}
	byPath := map[string]guest.File{}
	add := func(name string, mode *int32, user *int64, content []byte) {
		file := guest.File{
			Path:    path.Clean(name),
			Mode:    uint32(ptr.Deref(cmp.Or(mode, volume.DefaultMode), defaultMode)) & 0o777,
			Owner:   uint32(ptr.Deref(cmp.Or(user, volume.DefaultUser), 0)),
			Content: content,
		}
		if shared {
			file.Mode |= 0o440
		}
		byPath[file.Path] = file
	}
	keys := func(of kind, name string, items []corev1.KeyToPath, optional *bool) error {
		found, err := b.read(of, name, optional)
		if err != nil {
			return err
		}
		all := found.files()
		for _, item := range items {
			if content, has := all[item.Key]; has {
				add(item.Path, item.Mode, item.User, content)
			} else if !isSet(optional) {
				return fmt.Errorf("%s has no key %.253q", reference{kind: of, name: name}, item.Key)
			}
		}
		for key, content := range all {
			if len(items) == 0 {
				add(key, nil, nil, content)
			}
		}
		return nil
	}

	// A credential belongs to the command's user, who can then read it under any mode.
	ownerOr := func(user *int64) *int64 {
		return cmp.Or(user, volume.DefaultUser, containerSecurity(b.pod, b.container.Container).RunAsUser)
	}
	for n, source := range volume.Sources {
		var err error
		switch {
		case source.Secret != nil:
			err = keys(secret, source.Secret.Name, source.Secret.Items, source.Secret.Optional)
		case source.ConfigMap != nil:
			err = keys(configMap, source.ConfigMap.Name, source.ConfigMap.Items, source.ConfigMap.Optional)
		case source.DownwardAPI != nil:
			for _, item := range source.DownwardAPI.Items {
				value, failed := b.downward(item.FieldRef, item.ResourceFieldRef)
				add(item.Path, item.Mode, item.User, []byte(value))
				err = errors.Join(err, failed)
			}
		case source.ServiceAccountToken != nil:
			var held token
			held, err = b.token(source.ServiceAccountToken)
			expires = earlier(expires, held.expires)
			add(source.ServiceAccountToken.Path, nil, ownerOr(source.ServiceAccountToken.User), []byte(held.text))
		case source.ClusterTrustBundle != nil:
			var anchors []byte
			anchors, err = b.trustAnchors(source.ClusterTrustBundle)
			add(source.ClusterTrustBundle.Path, nil, ownerOr(source.ClusterTrustBundle.User), anchors)
		case source.PodCertificate != nil:
			var held credential
			want := source.PodCertificate
			held, err = b.certificate(fmt.Sprint(volumeName, "/", n), want)
			expires = earlier(expires, held.expires)
			for name, content := range map[string][]byte{
				want.KeyPath: held.key, want.CertificateChainPath: held.chain, want.CredentialBundlePath: slices.Concat(held.key, held.chain),
			} {
				if name != "" {
					add(name, nil, ownerOr(want.User), content)
				}
			}
		}
		problems = errors.Join(problems, err)
	}
	return slices.SortedFunc(maps.Values(byPath), func(a, b guest.File) int { return cmp.Compare(a.Path, b.Path) }), expires, problems
}
