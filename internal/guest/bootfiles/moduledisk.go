package bootfiles

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/klauspost/compress/flate"

	"github.com/torpor/torpor/internal/guest/modules"
)

// sectorSize is what the size of a disk must be a multiple of.
const sectorSize = 512

// Most of a distribution's modules drive hardware that no guest has. The disk travels with every
// snapshot, so it has only those that match usefulModules and not uselessModules, and what they depend on.
var (
	usefulModules = regexp.MustCompile(`^kernel/(arch/x86/crypto|block|crypto|fs|kernel|lib|mm|net|security|drivers/(android|block|md|vhost|virtio))/` +
		`|^kernel/drivers/net/((bonding|ipvlan|ppp|team|vxlan|wireguard)/|[^/]+$)|/uinput\.ko`)
	uselessModules = regexp.MustCompile(`^kernel/net/(atm|ax25|bluetooth|can|dsa|ieee802154|mac80211|mac802154|nfc|wireless)/`)
)

// moduleDiskID changes whenever a module's file does. Reading every module instead would slow each start of the daemon.
func (t moduleTree) moduleDiskID() string {
	sum := sha256.New()
	fmt.Fprintln(sum, t.release, usefulModules, uselessModules)
	for _, name := range slices.Sorted(maps.Keys(t.paths)) {
		if info, err := os.Stat(filepath.Join(t.dir, t.paths[name])); err == nil {
			fmt.Fprintln(sum, t.paths[name], info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

// moduleDisk builds the disk that package modules reads.
func (t moduleTree) moduleDisk() ([]byte, error) {
	var wanted []Driver
	for _, name := range slices.Sorted(maps.Keys(t.paths)) {
		if path := t.paths[name]; usefulModules.MatchString(path) && !uselessModules.MatchString(path) {
			wanted = append(wanted, Driver{Name: name, Optional: true})
		}
	}
	var disk, aliases bytes.Buffer
	archive := zip.NewWriter(&disk)
	compressor, _ := flate.NewWriter(nil, flate.BestSpeed) // The level is valid.
	archive.RegisterCompressor(zip.Deflate, func(to io.Writer) (io.WriteCloser, error) {
		compressor.Reset(to)
		return compressor, nil
	})
	add := func(name, comment string, content []byte) error {
		entry, err := archive.CreateHeader(&zip.FileHeader{Name: name, Comment: comment, Method: zip.Deflate})
		if err == nil {
			_, err = entry.Write(content)
		}
		return err
	}
	err := t.visit(wanted, func(m module) error {
		for _, alias := range m.aliases {
			fmt.Fprintln(&aliases, modules.Normalize(alias), m.name)
		}
		return add(m.name, m.dependencies, m.image)
	})
	if err := errors.Join(err, add(modules.Aliases, "", aliases.Bytes()), archive.Close()); err != nil {
		return nil, err
	}
	// A zip reader looks for the archive's end near the end of the file, so the padding does no harm.
	disk.Write(make([]byte, sectorSize-disk.Len()%sectorSize))
	return disk.Bytes(), nil
}
