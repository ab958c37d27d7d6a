package volume

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

const size = 32 << 20

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// create returns a volume with the given data at an offset.
func create(t *testing.T, offset int64, data []byte) string {
	f := testenv.Value(os.Create(filepath.Join(t.TempDir(), "volume")))(t)
	defer f.Close()
	testenv.Must(t, f.Truncate(size))
	testenv.Value(f.WriteAt(data, offset))(t)
	return f.Name()
}

func TestAVolumeIsEmptyOnlyIfEveryByteIsZero(t *testing.T) {
	for name, c := range map[string]struct {
		offset int64
		data   []byte
		empty  bool
	}{
		"a hole":                        {0, nil, true},
		"written zeros":                 {0, make([]byte, size), true},
		"a first byte":                  {0, []byte{1}, false},
		"a last byte":                   {size - 1, []byte{1}, false},
		"formatting that was cut short": {0, append(slices.Clip(formatting), "half a file system"...), true},
		"its mark elsewhere":            {512, formatting, false},
	} {
		if empty := testenv.Value(IsEmpty(t.Context(), create(t, c.offset, c.data)))(t); empty != c.empty {
			t.Errorf("%s: empty is %t", name, empty)
		}
	}
	if empty, err := IsEmpty(t.Context(), filepath.Join(t.TempDir(), "missing")); empty || err == nil {
		t.Errorf("a volume that cannot be read is empty: %t, %v", empty, err)
	}
}

func TestFormatMakesACleanFileSystemAndChangesTheDigest(t *testing.T) {
	testenv.Tools(t)
	path := create(t, 0, formatting)
	before := testenv.Value(Digest(t.Context(), path, HeadBytes))(t)
	testenv.Must(t, Format(t.Context(), path))
	if said, err := exec.CommandContext(t.Context(), "e2fsck", "-f", "-n", path).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, said)
	}
	if testenv.Value(IsEmpty(t.Context(), path))(t) || testenv.Value(Size(path))(t) != size || testenv.Value(Digest(t.Context(), path, HeadBytes))(t) == before {
		t.Error("the volume is still empty, has another size, or has the same digest")
	}
}
