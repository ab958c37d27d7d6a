package keyring

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/torpor/torpor/test/testenv"
)

const inBase64, inHex = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=", "0101010101010101010101010101010101010101010101010101010101010101"

func read(t *testing.T, text string) (Ring, error) {
	path := filepath.Join(t.TempDir(), "keys")
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return Read(path)
}

func TestAKeyFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	const clean = inBase64 + "\nunencrypted\n"
	want := testenv.Value(read(t, clean))(t)[0].ID
	for _, text := range []string{
		inHex + "\nUnencrypted", strings.Replace(clean, "=", "", 1), "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"),
		"# new\n\n\t" + inBase64 + "  # since May\n unencrypted ",
		testenv.Value(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean))(t),
	} {
		if ring := testenv.Value(read(t, text))(t); len(ring) != 2 || ring[0].ID != want || want == "" || ring[1].ID != "" {
			t.Errorf("%q gives %d keys, the first %q", text, len(ring), ring[0].ID)
		}
	}
}

func TestABadKeyFileIsRefusedWithoutShowingIt(t *testing.T) {
	for text, says := range map[string]string{
		"": "no key", "# none\n": "no key", "\n" + inBase64[4:]: "line 2", inHex + "01": "line 1", "hunter2": "word unencrypted", strings.Repeat("#", 1<<17): "larger than 64 KiB",
	} {
		_, err := read(t, text)
		testenv.Refused(t, err, says, "keys")
		if strings.Contains(err.Error(), "AQEB") || strings.Contains(err.Error(), "hunter2") {
			t.Error(err)
		}
	}
}
