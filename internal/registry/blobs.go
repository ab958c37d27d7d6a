package registry

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/stream"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// ErrDamaged marks a blob that is missing, or does not match its digest and size.
var ErrDamaged = errors.New("the registry's copy is damaged")

var errNotMounted = errors.New("the registry did not mount the blob")

// Has reports whether the repository has the blob at its full size.
func (s *Session) Has(ctx context.Context, digest v1.Hash, size int64) (bool, error) {
	layer, err := remote.Layer(s.Repository.Digest(digest.String()), s.Options(ctx)...)
	if err != nil {
		return false, err
	}
	held, err := layer.Size()
	if answered(err, http.StatusNotFound) {
		return false, nil
	}
	return err == nil && (held == size || held < 0), err
}

// Mount asks the registry to mount a blob from another of its repositories, and reports whether this
// repository then has it.
func (s *Session) Mount(ctx context.Context, from name.Repository, digest v1.Hash, size int64) (bool, error) {
	layer := &remote.MountableLayer{Layer: &blob{digest: digest, size: size}, Reference: from.Digest(digest.String())}
	err := remote.WriteLayer(s.Repository, layer, s.Options(ctx)...)
	if errors.Is(err, errNotMounted) {
		return false, nil
	}
	return err == nil, err
}

// stream uploads a blob in a single request.
func (s *Session) stream(ctx context.Context, write func(io.Writer) error) (v1.Hash, int64, error) {
	b := &blob{write: write}
	err := remote.WriteLayer(s.Repository, b, s.Options(ctx)...)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stop()
	b.write = nil
	return b.digest, b.size, cmp.Or(b.failure, err)
}

// blob is a layer for package remote to upload. Its digest is known only after it has been read. If
// write is nil, the blob can only be mounted.
type blob struct {
	// Layer is nil, because an upload calls none of its other methods.
	v1.Layer

	mu    sync.Mutex
	write func(io.Writer) error
	// reading and writing are the pipe and the goroutine of the latest upload attempt.
	reading *io.PipeReader
	writing sync.WaitGroup

	digest  v1.Hash
	size    int64
	failure error
}

// stop ends the latest attempt, after which its results are safe to read. The caller must hold mu.
func (b *blob) stop() {
	if b.reading != nil {
		_ = b.reading.Close()
	}
	b.writing.Wait()
}

func (b *blob) MediaType() (types.MediaType, error) { return types.OCILayer, nil }

func (b *blob) Digest() (v1.Hash, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stop()
	if b.digest.Hex == "" {
		return v1.Hash{}, stream.ErrNotComputed
	}
	return b.digest, nil
}

func (b *blob) Size() (int64, error) {
	_, err := b.Digest()
	return b.size, err
}

func (b *blob) Compressed() (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.write == nil {
		return nil, errNotMounted
	}
	b.stop()
	r, w := io.Pipe()
	b.reading = r
	b.digest, b.size, b.failure = v1.Hash{}, 0, nil
	write := b.write
	b.writing.Go(func() {
		// This empty write blocks until someone reads, so no work is done for a body that is never
		// sent.
		if _, err := w.Write(nil); err != nil {
			return
		}
		sum, size := sha256.New(), new(counter)
		err := write(io.MultiWriter(w, sum, size))
		if err == nil {
			b.digest, b.size = v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum.Sum(nil))}, int64(*size)
		} else if !errors.Is(err, io.ErrClosedPipe) {
			b.failure = err
		}
		_ = w.CloseWithError(err)
	})
	return r, nil
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// Read passes a blob to read, and succeeds only if the whole blob matches its digest and size. If read
// fails with an error for which blames is true, Read still checks the rest, so that a damaged download
// is not reported as a malformed blob.
func (s *Session) Read(ctx context.Context, digest v1.Hash, size int64, read func(io.Reader) error, blames func(error) bool) error {
	layer, err := remote.Layer(s.Repository.Digest(digest.String()), s.Options(ctx)...)
	if err != nil {
		return err
	}
	body, err := layer.Compressed()
	if LacksBlob(err) {
		return fmt.Errorf("%w: blob %s is missing", ErrDamaged, digest)
	} else if err != nil {
		return err
	}
	defer body.Close()
	checked := &measured{from: bufio.NewReaderSize(body, 64<<10), left: size}
	err = read(checked)
	if err == nil || blames(err) {
		_, _ = io.Copy(io.Discard, checked)
	}
	if checked.err != nil {
		return fmt.Errorf("blob %s: %w", digest, checked.err)
	}
	return err
}

// measured checks a blob's size as it is read, and remembers why the blob did not arrive intact.
type measured struct {
	from io.Reader
	left int64
	err  error
}

func (m *measured) Read(p []byte) (int, error) {
	if m.err != nil {
		return 0, m.err
	}
	n, err := m.from.Read(p)
	m.left -= int64(n)
	switch {
	case m.left < 0 || errors.Is(err, io.EOF) && m.left > 0:
		m.err = fmt.Errorf("%w: it does not have the size that its manifest gives", ErrDamaged)
	case err != nil && strings.HasPrefix(err.Error(), "error verifying"):
		// The library's error type is internal, so only its text can be matched.
		m.err = fmt.Errorf("%w: it does not match its digest", ErrDamaged)
	case err != nil && !errors.Is(err, io.EOF):
		m.err = err
	}
	return n, cmp.Or(m.err, err)
}
