package snapshot

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// Layout says how VM names and tags map to a registry's repositories.
type Layout string

const (
	// RepositoryPerVM stores a snapshot as <prefix>/<name>:<tag>, where cocoon-operator looks for it.
	RepositoryPerVM Layout = "per-vm"
	// SingleRepository stores a snapshot as <prefix>:<name>..<tag>, for registries that do not create
	// repositories on push.
	SingleRepository Layout = "single"
)

// In a single repository, these separators join the parts of a tag. They cannot occur in a name, where
// every dot has a letter or digit on both sides.
const (
	beforeTag  = ".."
	forSlash   = "._"
	beforeHash = ".-"
)

const (
	maxTag = 128
	// shortenedPart is how many characters of the name, of a hash and of the tag are kept when a tag
	// would be too long.
	shortenedPart = 40

	// These annotations make the manifest unique to its name and tag. Deleting it by digest, which
	// some registries require, then removes no other tag.
	nameAnnotation = "torpor.vm/name"
	tagAnnotation  = "torpor.vm/tag"
)

// Layout returns the layout that the remote uses.
func (r *Remote) Layout() Layout { return r.layout }

// Reference returns the registry reference of the named VM's snapshot.
func (r *Remote) Reference(vm string) string {
	if r.layout == SingleRepository {
		return r.prefix + ":" + r.tagOf(vm)
	}
	return r.prefix + "/" + vm + ":" + r.tag
}

// tagOf returns the tag that the VM's snapshot has in its repository.
func (r *Remote) tagOf(vm string) string {
	if r.layout != SingleRepository {
		return r.tag
	}
	flat := strings.ReplaceAll(vm, "/", forSlash)
	if tag := flat + beforeTag + r.tag; len(tag) <= maxTag {
		return tag
	}
	start := strings.TrimRight(flat[:min(len(flat), shortenedPart)], "._-")
	hash := sha256.Sum256([]byte(vm + ":" + r.tag))
	return fmt.Sprintf("%s%s%x%s%.*s", start, beforeHash, hash[:shortenedPart/2], beforeTag, shortenedPart, r.tag)
}

// splitTag reverses tagOf. The name is empty if the tag was shortened or has another form.
func splitTag(joined string) (vm, tag string) {
	flat, tag, found := strings.Cut(joined, beforeTag)
	vm = strings.ReplaceAll(flat, forSlash, "/")
	if !found || checkPath(vm) != nil {
		return "", tag
	}
	return vm, tag
}

// label adds the VM's name and the tag to a manifest, if all VMs share one repository.
func (r *Remote) label(manifest *v1.Manifest, vm string) {
	if r.layout == SingleRepository {
		annotate(manifest, nameAnnotation, vm)
		annotate(manifest, tagAnnotation, r.tag)
	}
}

func annotate(manifest *v1.Manifest, key, value string) {
	if manifest.Annotations == nil {
		manifest.Annotations = map[string]string{}
	}
	manifest.Annotations[key] = value
}

func (r *Remote) parse(vm string) (name.Reference, error) {
	if err := checkPath(vm); err != nil {
		return nil, err
	}
	return r.client.Parse(r.Reference(vm))
}
