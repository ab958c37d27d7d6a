package image

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestADiskHasTheSameFeaturesWhateverTheHostsDefaults(t *testing.T) {
	testenv.Tools(t)
	dir := t.TempDir()
	config, disk := filepath.Join(dir, "mke2fs.conf"), filepath.Join(dir, "disk")
	testenv.Must(t, os.WriteFile(config, []byte(`[defaults]
	base_features = sparse_super,filetype,inline_data
[fs_types]
	ext4 = {
		features = extent,metadata_csum,metadata_csum_seed,has_journal,orphan_file
	}
`), 0o600))
	t.Setenv("MKE2FS_CONFIG", config)
	store := testenv.Value(Open(t.TempDir(), nil))(t)
	testenv.Must(t, store.format(t.Context(), t.TempDir(), "", diskSize, disk))

	// features holds the three feature words of an ext4 superblock.
	type features struct{ Compatible, Incompatible, ReadOnly uint32 }
	var got features
	testenv.Value(binary.Decode(testenv.Value(os.ReadFile(disk))(t)[1024+0x5c:], binary.LittleEndian, &got))(t)
	if want := (features{0x3c, 0x2c2, 0x46b}); got != want {
		t.Errorf("the features are %#x, want %#x", got, want)
	}
}
