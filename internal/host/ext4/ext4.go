// Package ext4 makes file systems that every guest's kernel can mount, with the host's mke2fs.
package ext4

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/google/uuid"

	"github.com/torpor/torpor/internal/host/process"
)

// features begins with "none" to drop the host's defaults. Those follow the host's kernel, and may
// include features that a guest's kernel cannot mount, such as orphan_file before Linux 5.15. Linux
// 3.18 supports all that are listed.
const features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
	"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

// ErrTooSmall means that the files do not fit.
var ErrTooSmall = errors.New("the file system is too small")

// Make formats a file that is all holes, and so zeroes nothing. It copies in the tree at root, unless that is empty.
// The UUID is derived from the seed, unless that is empty. It is part of many blocks' checksums, so two hosts that use the
// same seed and tree make file systems that differ in few blocks.
func Make(ctx context.Context, path, root, seed string) error {
	args := []string{"-q", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", "-O", features, "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard"}
	if root != "" {
		args = append(args, "-d", root)
	}
	if seed != "" {
		args = append(args, "-U", uuid.NewSHA1(uuid.NameSpaceURL, []byte(seed)).String())
	}
	cmd := exec.CommandContext(ctx, "mke2fs", append(args, path)...)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	var said strings.Builder
	cmd.Stdout, cmd.Stderr = &said, &said
	switch err := process.RunTied(cmd); {
	case err == nil:
		return nil
	case strings.Contains(said.String(), "Could not allocate"):
		return ErrTooSmall
	default:
		return fmt.Errorf("%w: %.400s", err, said.String())
	}
}
