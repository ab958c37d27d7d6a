package image

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"

	"github.com/kdomanski/iso9660"

	"github.com/torpor/torpor/internal/base/durable"
)

// seedLabel is the volume label by which cloud-init's NoCloud source finds its disk.
const seedLabel = "CIDATA"

// seedName matches the file names that ISO 9660 stores unchanged.
var seedName = regexp.MustCompile(`^[a-z0-9_-]{1,28}$`)

// WriteSeed writes a cloud-init seed, which is an ISO 9660 disk with the given files.
func WriteSeed(path string, files map[string][]byte) (err error) {
	w, err := iso9660.NewWriter()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Cleanup()) }()
	for name, content := range files {
		if !seedName.MatchString(name) {
			return fmt.Errorf("%.100q cannot be a file on the cloud-init seed; use a name of up to 28 lower-case letters, digits, '-' and '_'", name)
		}
		if err := w.AddFile(bytes.NewReader(content), name); err != nil {
			return err
		}
	}
	var disk bytes.Buffer
	if err := w.WriteTo(&disk, seedLabel); err != nil {
		return err
	}
	// Pad the disk, because programs that detect file systems read well beyond the end of such a small
	// one.
	disk.Write(make([]byte, 1<<20))
	return durable.WriteFile(path, disk.Bytes())
}
