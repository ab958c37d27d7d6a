package registry

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

const (
	// A chunked upload holds one chunk in memory. The size starts at firstChunk, and is halved down to
	// smallestChunk until the registry accepts it.
	firstChunk, smallestChunk = 8 << 20, 256 << 10
	// largestChunk caps the minimum chunk size that a registry can demand.
	largestChunk = 32 << 20
	// chunkLifetime is how long a chunk size that worked is reused for the same registry.
	chunkLifetime = time.Hour
	// statusOriginTimeout is Cloudflare's answer to a request that takes too long.
	statusOriginTimeout = 524
)

// Upload streams the output of write to the registry as one blob. It calls write again if the upload
// must start over, and no call is still running when it returns.
//
// A blob is sent in a single request, which is the only way that all registries accept: Artifact
// Registry allows no second chunk, and GHCR's largest chunk is smaller than ECR's smallest. Upload
// falls back to chunks only if that request is cut off.
func (s *Session) Upload(ctx context.Context, write func(io.Writer) error) (v1.Hash, int64, error) {
	host := s.Repository.RegistryStr()
	chunk, _ := s.client.chunks.get(host)
	var first error
	for {
		digest, size, written, err := s.uploadOnce(ctx, chunk, write)
		if err == nil {
			// Remember the size only if the blob took several chunks, which proves that the registry
			// accepts them.
			if first != nil && size > int64(chunk) {
				s.client.chunks.put(host, chunk, chunkLifetime)
			}
			return digest, size, nil
		}
		s.client.chunks.drop(host)
		if ctx.Err() != nil || !isCutOff(err) || written <= smallestChunk || chunk == smallestChunk {
			if first != nil {
				err = fmt.Errorf("the registry or a proxy before it cut off a large upload, and chunks of %d KiB failed too: %w; at first: %s", chunk>>10, err, first.Error())
			}
			return v1.Hash{}, 0, err
		}
		if first == nil {
			first = err
		}
		chunk /= 2
		if chunk == 0 {
			chunk = firstChunk
		}
	}
}

// uploadOnce makes one attempt, with chunks of the given size or a single request if that is zero. It
// also returns how many bytes write produced.
func (s *Session) uploadOnce(ctx context.Context, chunk int, write func(io.Writer) error) (digest v1.Hash, size int64, written counter, err error) {
	counted := func(w io.Writer) error { return write(io.MultiWriter(&written, w)) }
	if chunk == 0 {
		digest, size, err = s.stream(ctx, counted)
	} else {
		digest, size, err = s.sendChunks(ctx, chunk, counted)
	}
	return digest, size, written, err
}

// isCutOff reports whether an upload request may have failed because of its size or duration.
func isCutOff(err error) bool {
	if answer, ok := errors.AsType[*transport.Error](err); ok {
		return answer.Request != nil && answer.Request.Method == http.MethodPatch && answered(err,
			http.StatusRequestEntityTooLarge, http.StatusRequestedRangeNotSatisfiable,
			http.StatusRequestTimeout, http.StatusBadGateway, http.StatusGatewayTimeout, statusOriginTimeout)
	}
	// A proxy may simply close the connection. A timeout does not count, because that is the node's
	// own stall limit.
	broken, ok := errors.AsType[*url.Error](err)
	return ok && broken.Op == "Patch" && !broken.Timeout()
}

func (s *Session) sendChunks(ctx context.Context, chunk int, write func(io.Writer) error) (v1.Hash, int64, error) {
	u := &chunkedUpload{ctx: ctx, transport: s.transport, location: &url.URL{
		Scheme: s.Repository.Scheme(), Host: s.Repository.RegistryStr(), Path: "/v2/" + s.Repository.RepositoryStr() + "/blobs/uploads/",
	}}
	header, err := u.send(http.MethodPost, nil, http.StatusAccepted)
	if err != nil {
		return v1.Hash{}, 0, err
	}
	// The result is zero if the registry states no minimum.
	least, _ := strconv.Atoi(header.Get("OCI-Chunk-Min-Length"))
	u.chunk = max(chunk, min(least, largestChunk))

	sum := sha256.New()
	if err := write(io.MultiWriter(u, sum)); err != nil {
		return v1.Hash{}, 0, err
	}
	if err := u.flush(); err != nil {
		return v1.Hash{}, 0, err
	}
	digest := v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sum.Sum(nil))}
	query := u.location.Query()
	query.Set("digest", digest.String())
	u.location.RawQuery = query.Encode()
	_, err = u.send(http.MethodPut, nil, http.StatusCreated)
	return digest, u.sent, err
}

// chunkedUpload sends what is written to it as ranged PATCH requests, which the library does not
// support.
type chunkedUpload struct {
	ctx       context.Context
	transport http.RoundTripper
	// location is where the next request goes.
	location *url.URL
	chunk    int
	pending  []byte
	sent     int64
}

func (u *chunkedUpload) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		if u.pending == nil {
			u.pending = make([]byte, 0, u.chunk)
		}
		n := min(len(p)-written, u.chunk-len(u.pending))
		u.pending = append(u.pending, p[written:written+n]...)
		written += n
		if len(u.pending) == u.chunk {
			err = u.flush()
		}
	}
	return written, err
}

func (u *chunkedUpload) flush() error {
	if len(u.pending) == 0 {
		return nil
	}
	// ECR answers 201, and older registries 204.
	_, err := u.send(http.MethodPatch, u.pending, http.StatusAccepted, http.StatusCreated, http.StatusNoContent)
	// Do not reuse the buffer, because the transport may still be reading it if the registry answered
	// early.
	u.sent += int64(len(u.pending))
	u.pending = nil
	return err
}

// send makes one request of the upload, and notes where the next one goes.
func (u *chunkedUpload) send(method string, body []byte, statuses ...int) (http.Header, error) {
	request, err := http.NewRequestWithContext(u.ctx, method, u.location.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/octet-stream")
	if len(body) > 0 {
		request.Header.Set("Content-Range", fmt.Sprintf("%d-%d", u.sent, u.sent+int64(len(body))-1))
	}
	response, err := (&http.Client{Transport: u.transport}).Do(request)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		// Leave the query out of the error, because it may hold a signature.
		failed.URL = u.location.Scheme + "://" + u.location.Host + u.location.Path
	}
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if err := transport.CheckError(response, statuses...); err != nil || method == http.MethodPut {
		return nil, err
	}
	u.location, err = response.Location()
	if err != nil {
		return nil, fmt.Errorf("the answer to an upload's %s does not say where to continue: %w", method, err)
	}
	return response.Header, nil
}
