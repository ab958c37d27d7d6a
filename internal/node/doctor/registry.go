package doctor

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/snapshot"
)

const (
	doctorRepository = "torpor-doctor"
	// reachFix is the advice for a registry that cannot be reached or logged in to.
	reachFix = "check OCI_REGISTRY; log in as root with `docker login` or `crane auth login`; name a private authority in TORPOR_REGISTRY_CA, or a host without TLS in TORPOR_INSECURE_REGISTRIES"
)

// checkRegistry pushes, pulls, overwrites and deletes a small snapshot, as the node does with a VM's.
func (d *doctor) checkRegistry(ctx context.Context) {
	if d.Remote == nil {
		d.warn("registry", errors.New("none is set, so a hibernated VM has only its copy on this node"), "set OCI_REGISTRY; cocoon-operator needs one")
		return
	}
	if !d.checkKeys(ctx) {
		// Nothing can be pushed, but the registry's own faults should show now too.
		if _, err := d.Remote.Lookup(ctx, doctorRepository, ""); err != nil && !errors.Is(err, snapshot.ErrAbsent) {
			d.fail("registry", err, reachFix)
		}
		return
	}
	// The tag is random, so that several hosts can be checked at once. It begins like a VM's tag, so that a
	// registry's rules for tags apply to both.
	remote := d.Remote.At(snapshot.HibernateTag + "-check-" + strings.ToLower(rand.Text()))
	if !d.checkPush(ctx, remote) {
		return
	}
	d.checkOverwrite(ctx, remote)
	d.checkDelete(ctx, remote)
}

// pushSample pushes a new snapshot that has one file, and returns that file's content.
func (d *doctor) pushSample(ctx context.Context, remote *snapshot.Remote) (stored snapshot.Stored, content []byte, err error) {
	dir, err := os.MkdirTemp(d.scratch, "sent-")
	if err != nil {
		return stored, nil, err
	}
	content = []byte(rand.Text())
	if err := os.WriteFile(filepath.Join(dir, "disk"), content, 0o600); err != nil {
		return stored, nil, err
	}
	if _, err := snapshot.Commit(dir, doctorRepository, []byte("{}"), []string{"disk"}); err != nil {
		return stored, nil, err
	}
	stored, err = remote.Push(ctx, doctorRepository, dir, snapshot.Lineage{Writer: doctorRepository})
	return stored, content, err
}

// checkPush does what a new pod, its first hibernation and a wake on another node do. It reports whether the tag was made.
func (d *doctor) checkPush(ctx context.Context, remote *snapshot.Remote) bool {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	if _, err := remote.Lookup(ctx, doctorRepository, ""); !errors.Is(err, snapshot.ErrAbsent) {
		d.fail("registry push", errors.Join(errors.New("the registry does not say that a new VM has no snapshot, so no pod would start"), err), reachFix)
		return false
	}
	_, content, err := d.pushSample(ctx, remote)
	if errors.Is(err, snapshot.ErrNoRepository) {
		d.fail("registry push", err, "create the repository that OCI_REGISTRY names and set TORPOR_REGISTRY_LAYOUT=single, or let the registry create repositories on a push")
		return false
	}
	if err != nil {
		d.fail("registry push", err, reachFix)
		return false
	}
	d.pass("registry push", "%s", remote.Reference(doctorRepository))

	fetched := filepath.Join(d.scratch, "fetched")
	stored, err := remote.Lookup(ctx, doctorRepository, "")
	if err == nil {
		err = remote.Pull(ctx, doctorRepository, stored, fetched)
	}
	if got, _ := os.ReadFile(filepath.Join(fetched, "disk")); err != nil || !bytes.Equal(got, content) {
		d.fail("registry pull", errors.Join(errors.New("what was pushed does not come back"), err), "let the node's credentials pull, and let this host reach the storage that the registry redirects to")
	} else {
		d.pass("registry pull", "what was pushed comes back")
	}
	return true
}

// checkOverwrite does what a second hibernation does, and then the HEAD request with which the node checks a tag.
func (d *doctor) checkOverwrite(ctx context.Context, remote *snapshot.Remote) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	const check = "registry retag"
	pushed, _, err := d.pushSample(ctx, remote)
	if err != nil {
		d.fail(check, fmt.Errorf("no VM could hibernate a second time: %w", err), "turn off immutable tags, and let the node's credentials overwrite a tag")
		return
	}
	if found, err := remote.Lookup(ctx, doctorRepository, ""); err != nil || found.ID != pushed.ID {
		d.fail(check, errors.Join(errors.New("the tag does not name the snapshot that was pushed last"), err), "name the registry itself in OCI_REGISTRY, and not a cache or a mirror")
		return
	}
	if digest, err := remote.TagDigest(ctx, doctorRepository); digest != pushed.Digest {
		d.warn(check, errors.Join(errors.New("a HEAD request does not give the tag's digest, so each check of a hibernated VM fetches its manifest"), err),
			"let the proxy before the registry pass HEAD requests and the header Docker-Content-Digest")
		return
	}
	d.pass(check, "a second push moves the tag")
}

func (d *doctor) checkDelete(ctx context.Context, remote *snapshot.Remote) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	byTag, err := remote.DeletesByTag(ctx, doctorRepository)
	removeErr := remote.Remove(ctx, doctorRepository)
	if removeErr == nil {
		if _, lookupErr := remote.Lookup(ctx, doctorRepository, ""); !errors.Is(lookupErr, snapshot.ErrAbsent) {
			removeErr = errors.Join(errors.New("the registry does not say that the deleted snapshot is gone"), lookupErr)
		}
	}
	err = errors.Join(removeErr, err)
	switch {
	case removeErr != nil:
		d.fail("registry delete", err, "let the node's credentials delete, and turn off immutable tags")
	case remote.Layout() == snapshot.SingleRepository:
		// Only cocoon-operator needs deletion by tag, and it cannot work with this layout at all.
		d.pass("registry delete", "a deleted snapshot is gone; cocoon-operator cannot use the layout %s", snapshot.SingleRepository)
	case err != nil || !byTag:
		d.warn("registry delete", errors.Join(errors.New("it does not delete by tag, which cocoon-operator needs"), err),
			"let the node's credentials delete; for Distribution, use version 3 with storage.delete.enabled")
	default:
		d.pass("registry delete", "it deletes by tag")
	}
}
