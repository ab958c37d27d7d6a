package snapshot

import (
	"context"
	"errors"
	"fmt"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/registry"
)

// TagDigest returns the digest of the manifest that the VM's tag names. It uses a HEAD request, which
// hosted registries rate-limit far less than the GET of Lookup. With the ping and the login, it makes
// at most three requests.
//
// A response to HEAD has no body, so a proxy's 404 looks like the registry's, and ErrAbsent proves
// nothing here. Call Lookup for any result other than the expected digest.
func (r *Remote) TagDigest(ctx context.Context, vm string) (digest string, err error) {
	access, err := r.access(vm, transport.PullScope)
	if err != nil {
		return "", err
	}
	found, err := r.client.TagDigest(ctx, access, r.tagOf(vm))
	if errors.Is(err, registry.ErrNotFound) {
		err = ErrAbsent
	}
	if err != nil {
		return "", fmt.Errorf("check %s: %w", r.Reference(vm), err)
	}
	return found.String(), nil
}
