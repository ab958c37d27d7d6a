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

// ErrDamaged marks a blob that is missing, or is not what its digest and size say.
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

// Mount reports whether the repository has the blob after asking for that of
// another in the same registry.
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

// blob is a layer whose digest is known only once it has been read, or one that
// can only be mounted.
type blob struct {
	v1.Layer // An upload needs none of the rest.

	mu    sync.Mutex
	write func(io.Writer) error
	// reading and writing are the two ends of the latest attempt.
	reading *io.PipeReader
	writing sync.WaitGroup

	digest  v1.Hash
	size    int64
	failure error
}

// stop needs the lock, and makes the attempt's results safe to read.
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
	if b.stop(); b.digest.Hex == "" {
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
	b.reading, b.digest, b.size, b.failure = r, v1.Hash{}, 0, nil
	write := b.write
	b.writing.Go(func() {
		// An empty write waits for a reader, so a body that is never sent costs nothing.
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

// Read gives read the blob, and succeeds only if all of it matched its digest and
// size. So that damage is not blamed on the blob's author, it reads on to the end
// after an error that blames says is of that kind.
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
	if err = read(checked); err == nil || blames(err) {
		_, _ = io.Copy(io.Discard, checked)
	}
	if checked.err != nil {
		return fmt.Errorf("blob %s: %w", digest, checked.err)
	}
	return err
}

// measured remembers why a blob did not arrive whole.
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
	switch m.left -= int64(n); {
	case m.left < 0 || errors.Is(err, io.EOF) && m.left > 0:
		m.err = fmt.Errorf("%w: it does not have the size that its manifest gives", ErrDamaged)
	case err != nil && strings.HasPrefix(err.Error(), "error verifying"): // The library's type is internal.
		m.err = fmt.Errorf("%w: it does not match its digest", ErrDamaged)
	case err != nil && !errors.Is(err, io.EOF):
		m.err = err
	}
	return n, cmp.Or(m.err, err)
}
