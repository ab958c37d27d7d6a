package snapshot

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/registry"
)

// TagDigest returns the digest of the manifest that the VM's tag names. It sends
// a HEAD request, which hosted registries meter far less than the GET of Lookup.
//
// The answer to a HEAD has no body, so a proxy's 404 looks like the registry's,
// and the ErrAbsent returned here proves nothing. Any result other than the
// expected digest is only a reason to call Lookup.
func (r *Remote) TagDigest(ctx context.Context, vm string) (digest string, err error) {
	err = r.use(ctx, vm, transport.PullScope, func(s *registry.Session) error {
		found, err := remote.Head(s.Repository.Tag(r.tag), s.Options(ctx)...)
		if answer, ok := errors.AsType[*transport.Error](err); ok && answer.StatusCode == http.StatusNotFound {
			return absence{err}
		} else if err != nil {
			return err
		}
		digest = found.Digest.String()
		return nil
	})
	if err != nil {
		return "", fmt.Errorf("check %s: %w", r.Reference(vm), err)
	}
	return digest, nil
}
