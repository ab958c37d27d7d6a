package image

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/torpor/torpor/internal/base/sparse"
)

// checkRoom fails if less than 1/32 of the file system is free. A pod chooses its image's size, and
// must not be able to fill the disk that running guests need.
func checkRoom(path string) error {
	if size, free, err := sparse.Space(path); err == nil && free < size/32 {
		return fmt.Errorf("the node's disk is nearly full: %w", syscall.ENOSPC)
	}
	return nil
}

// errTooLong means that fill read more than its limit.
var errTooLong = errors.New("the file exceeds its size limit")

// fill copies up to most bytes into an empty file, and leaves holes for zero pages.
func fill(out *os.File, from io.Reader, buf []byte, most int64) error {
	for at := int64(0); at <= most; {
		// io.ReadFull is not used, because it reports a short last chunk and a broken connection with
		// the same error.
		n, ended := 0, error(nil)
		for n < len(buf) && ended == nil {
			var more int
			more, ended = from.Read(buf[n:])
			n += more
		}
		err := cmp.Or(checkRoom(out.Name()), sparse.Write(out, at, buf[:n]))
		at += int64(n)
		if err == nil && errors.Is(ended, io.EOF) {
			return out.Truncate(at)
		} else if err := cmp.Or(err, ended); err != nil {
			return err
		}
	}
	return errTooLong
}
