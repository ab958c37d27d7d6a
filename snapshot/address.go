package snapshot

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// Layout says how names and tags map to a registry's repositories.
type Layout string

const (
	// RepositoryPerVM keeps a snapshot as <prefix>/<name>:<tag>, where cocoon-operator looks for it.
	RepositoryPerVM Layout = "per-vm"
	// SingleRepository keeps it as <prefix>:<name>..<tag>, for registries that create no repository on a push.
	SingleRepository Layout = "single"
)

// In a single repository, these marks join the parts of a tag. No name contains
// any of them, since a name has a letter or digit on both sides of each dot.
const (
	beforeTag  = ".."
	forSlash   = "._"
	beforeHash = ".-"
)

const (
	maxTag = 128
	// A tag that would be too long keeps this many characters of the name, of a hash and of the tag.
	shortenedPart = 40

	// A manifest with these annotations differs from that of every other name and tag, so
	// a registry that deletes only by digest takes no second tag along.
	nameAnnotation = "torpor.vm/name"
	tagAnnotation  = "torpor.vm/tag"
)

// Layout returns the one in use.
func (r *Remote) Layout() Layout { return r.layout }

// Reference is where the named VM's snapshot is kept.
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

// splitTag undoes tagOf. The name is empty if the tag was shortened, or is not of that form.
func splitTag(joined string) (vm, tag string) {
	flat, tag, found := strings.Cut(joined, beforeTag)
	if vm = strings.ReplaceAll(flat, forSlash, "/"); !found || checkPath(vm) != nil {
		return "", tag
	}
	return vm, tag
}

// label writes the VM's name and the tag into a manifest that shares its repository with those of other VMs.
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
