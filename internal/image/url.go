package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/internal/base/sparse"
)

// isURL reports whether reference is the URL of a disk image rather than an OCI reference.
func isURL(reference string) bool {
	scheme, _, _ := strings.Cut(strings.ToLower(reference), "://")
	return (scheme == "http" || scheme == "https") && strings.Contains(reference, "://")
}

// Redact removes the credentials and the query from a URL. It returns other references unchanged.
func Redact(reference string) string {
	if !isURL(reference) {
		return reference
	}
	reference, _, _ = strings.Cut(reference, "?")
	if scheme, rest, _ := strings.Cut(reference, "://"); strings.Contains(rest, "@") {
		return scheme + "://" + rest[strings.LastIndex(rest, "@")+1:]
	}
	return reference
}

// download fetches a disk image, unless the server says that the cached one is current. If the URL
// ends in #sha256=HEX, the content must have that checksum.
func (s *Store) download(ctx context.Context, r Request) (origin, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, r.Reference, nil)
	if err != nil {
		return origin{}, fmt.Errorf("%w: %w", ErrUnusable, withoutURL(err))
	}
	sum, pinned := strings.CutPrefix(strings.ToLower(request.URL.Fragment), "sha256=")
	if request.URL.Fragment != "" && !pinned {
		return origin{}, fmt.Errorf("%w: only #sha256= and a checksum may follow a URL", ErrUnusable)
	}
	// Anyone who has the URL can download it, so all owners share its cache entry.
	const everyone = "/"
	known := s.recall(everyone, r.Reference)
	for header, value := range map[string]string{"If-None-Match": known.ETag, "If-Modified-Since": known.Modified} {
		if value != "" {
			request.Header.Set(header, value)
		}
	}
	response, err := (&http.Client{Transport: s.client.Downloads()}).Do(request)
	if err != nil {
		return origin{}, withoutURL(err)
	}
	defer response.Body.Close()
	switch {
	case known.Entry != "" && (response.StatusCode == http.StatusNotModified || response.StatusCode == http.StatusOK && pinned):
		return known, s.remember(everyone, r.Reference, known)
	case response.StatusCode != http.StatusOK:
		return origin{}, fmt.Errorf("the server answers %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}

	known = origin{ETag: response.Header.Get("ETag"), Modified: response.Header.Get("Last-Modified")}
	err = s.once(fmt.Sprint(r.Reference, " ", r.Size, known, response.ContentLength), func() error {
		work, err := os.MkdirTemp(s.dir, "downloading-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(work)
		file := filepath.Join(work, "disk")
		digest, err := receive(file, response, r.Size)
		if err != nil {
			return err
		} else if pinned && digest != "sha256:"+sum {
			return fmt.Errorf("%w: its content has the checksum %s, which differs from the #sha256= in its URL", ErrUnusable, digest)
		}
		known.Entry = entryName("URL", digest)
		return s.add(ctx, known.Entry, r.Size, func(e *entry) error {
			e.Config.Digest = digest
			e.Disk = true
			return convertDisk(ctx, file, e.path(rawDisk), r.Size)
		})
	})
	if err != nil {
		return origin{}, err
	}
	return known, s.remember(everyone, r.Reference, known)
}

func withoutURL(err error) error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		return withURL.Err
	}
	return err
}

// receive saves a response to path and returns its digest. The size limit is a little above the
// disk's, to allow for the tables of a full qcow2 file.
func receive(path string, response *http.Response, size int64) (digest string, err error) {
	most := size + size/64 + 8<<20
	if response.ContentLength > most {
		return "", tooLarge(size)
	}
	sum := sha256.New()
	err = sparse.Create(path, 0, func(out *os.File) error {
		return fill(out, io.TeeReader(response.Body, sum), make([]byte, sparse.MaxRun), most)
	})
	if errors.Is(err, errTooLong) {
		err = tooLarge(size)
	}
	return fmt.Sprintf("sha256:%x", sum.Sum(nil)), err
}
