package keys

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func TestACopyFollowsEditsAndOutlivesAReplacedSecret(t *testing.T) {
	expand := strings.NewReplacer("A", strings.Repeat("a", 64), "B", strings.Repeat("b", 64), "C", strings.Repeat("c", 64), "-", "unencrypted", " ", "\n", "|", earlierMark).Replace
	had := ""
	for _, step := range [][2]string{
		{"A -", "A -"}, {"A", "A"}, {"A B", "A B"}, {"B A", "B A"}, {"B", "B"},
		{"C", "C|B "}, {"C", "C|B "}, {"A", "A|C B "}, {"-", "-|A C B "}, {"A B", "A B|C "}, {"A C", "A C"},
		{"C A", "C A"}, {"A", "A|C "},
	} {
		if had = merge(had, expand(step[0])); had != expand(step[1]) {
			t.Fatalf("the Secret %q gives %q", step[0], had)
		}
	}
}

func TestAKeyFileThatOthersCanReadIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "keys")
	testenv.Must(t, os.WriteFile(path, []byte("\ufeff"+strings.Repeat("a", 64)+"\r\n"), 0o600))
	testenv.Value(ReadFile(path))(t)
	for _, mode := range []os.FileMode{0o640, 0o604, 0o620} {
		testenv.Must(t, os.Chmod(path, mode))
		_, err := ReadFile(path)
		testenv.Refused(t, err, "chmod 600", path)
	}
}

const inBase64, inHex = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=", "0101010101010101010101010101010101010101010101010101010101010101"

func read(t *testing.T, text string) ([]string, error) {
	path := filepath.Join(t.TempDir(), "keys")
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	text, err := ReadFile(path)
	if err != nil {
		return nil, err
	}
	return snapshot.KeyIDs(text)
}

func TestAKeyFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	const clean = inBase64 + "\nunencrypted\n"
	want := testenv.Value(read(t, clean))(t)[0]
	for _, text := range []string{
		inHex + "\nUnencrypted", strings.Replace(clean, "=", "", 1), "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"),
		"# new\n\n\t" + inBase64 + "  # since May\n unencrypted ",
		testenv.Value(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean))(t),
	} {
		if ring := testenv.Value(read(t, text))(t); len(ring) != 2 || ring[0] != want || want == "" || ring[1] != "" {
			t.Errorf("%q gives %d keys, the first %q", text, len(ring), ring[0])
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
