package registry

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// ErrNoRanges means that a registry sends only whole blobs.
var ErrNoRanges = errors.New("the registry does not serve parts of a blob")

type backgroundKey struct{}

// InBackground gives the requests of ReadRange the lowest urgency of RFC 9218, which some servers and proxies follow.
func InBackground(ctx context.Context) context.Context {
	return context.WithValue(ctx, backgroundKey{}, true)
}

// ReadRange passes a part of a blob to read. Nothing checks it against the digest, so the caller must have a way to.
// It follows every redirect that the transport allows, and so is only for a registry that is Trusted.
func (s *Session) ReadRange(ctx context.Context, digest v1.Hash, offset, length int64, read func(io.Reader) error) error {
	blob := url.URL{Scheme: s.Repository.Scheme(), Host: s.Repository.RegistryStr(), Path: fmt.Sprintf("/v2/%s/blobs/%s", s.Repository.RepositoryStr(), digest)}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, blob.String(), nil)
	if err != nil {
		return err
	}
	span := fmt.Sprintf("%d-%d", offset, offset+length-1)
	request.Header.Set("Range", "bytes="+span)
	if ctx.Value(backgroundKey{}) != nil {
		request.Header.Set("Priority", "u=7")
	}
	response, err := (&http.Client{Transport: s.transport}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch err := transport.CheckError(response, http.StatusOK, http.StatusPartialContent, http.StatusRequestedRangeNotSatisfiable); {
	case LacksBlob(err), LacksRepository(err):
		return fmt.Errorf("%w: blob %s is missing", ErrDamaged, digest)
	case err != nil:
		return err
	case response.StatusCode == http.StatusOK:
		return ErrNoRanges
	case !strings.HasPrefix(response.Header.Get("Content-Range"), "bytes "+span+"/"):
		return fmt.Errorf("%w: blob %s does not have the size that its manifest gives", ErrDamaged, digest)
	}
	checked := &measured{from: bufio.NewReaderSize(response.Body, 64<<10), left: length}
	err = read(checked)
	if err == nil {
		// Reading to the end lets the connection be used again.
		_, _ = io.Copy(io.Discard, checked)
	}
	if checked.err != nil {
		return fmt.Errorf("blob %s: %w", digest, checked.err)
	}
	return err
}
