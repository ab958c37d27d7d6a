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

// checkRoom keeps an image, whose size its pod chooses, from taking the last
// thirty-second of the file system from the guests that run.
func checkRoom(path string) error {
	if size, free, err := sparse.Space(path); err == nil && free < size/32 {
		return fmt.Errorf("the node's disk is nearly full: %w", syscall.ENOSPC)
	}
	return nil
}

// errTooLong is that of a reader with more than it may have.
var errTooLong = errors.New("it is longer than it may be")

// fill writes what a reader has to an empty file, with holes for its zeros.
func fill(out *os.File, from io.Reader, buf []byte, most int64) error {
	for at := int64(0); at <= most; {
		// Unlike io.ReadFull, this tells a short last chunk from a broken connection.
		n, ended := 0, error(nil)
		for n < len(buf) && ended == nil {
			var more int
			more, ended = from.Read(buf[n:])
			n += more
		}
		err := cmp.Or(checkRoom(out.Name()), sparse.Write(out, at, buf[:n]))
		if at += int64(n); err == nil && errors.Is(ended, io.EOF) {
			return out.Truncate(at)
		} else if err := cmp.Or(err, ended); err != nil {
			return err
		}
	}
	return errTooLong
}
