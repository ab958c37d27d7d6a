package config

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/torpor/torpor/test/testenv"
)

func saved(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// asPeopleSaveIt returns the same text in several encodings.
func asPeopleSaveIt(t *testing.T, text string) []string {
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	return []string{
		text, windows, byteOrderMark + windows, strings.ReplaceAll(text, "\n", "  \n"), strings.TrimSpace(text),
		testenv.Value(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows))(t),
	}
}

func TestAnEnvironmentFileReadsTheSameHoweverItIsSaved(t *testing.T) {
	for _, text := range append(asPeopleSaveIt(t, "VK_NODE_NAME=host-7\n# A comment.\n\nVK_PROVIDER_ID=a#b=c\nVK_NODE_POOL=file\nOCI_REGISTRY=\n"),
		"VK_NODE_NAME=\"host-7\"\nVK_PROVIDER_ID='a#b=c' # Its id.\nOCI_REGISTRY=\"\"\n",
		"  export VK_NODE_NAME = host-7\t# Its name.\n; A comment.\n"+byteOrderMark+"VK_PROVIDER_ID=\u00a0a#b=c\nOCI_REGISTRY= # None.\nVK_NODE_NAME=host-7",
	) {
		s := testenv.Value(parse(t, map[string]string{"VK_NODE_POOL": ` "environment"` + "\r"}, "--env-file="+saved(t, text)))(t)
		if s.Node.Name != "host-7" || s.Node.ProviderID != "a#b=c" || s.Node.Pool != "environment" || s.Remote != nil {
			t.Errorf("%q gives %+v", text, s.Node)
		}
	}
}

func TestABadLineIsNamedWithoutItsValue(t *testing.T) {
	for text, says := range map[string]string{
		"\nVK_NODE_NAME: hunter2":                  "line 2 is not NAME=value",
		"V\x00K\x00=hunter2":                       "line 1 is not NAME=value in UTF-8",
		`VK_NODE_NAME="hunter2`:                    "line 1: the value of VK_NODE_NAME",
		"VK_NODE_NAME=“hunter2”":                   "straight quotes",
		"VK_NODE_NAME=hunter2\n\nVK_NODE_NAME=b\n": "lines 1 and 3",
		strings.Repeat("#", maxEnvFile+1):          "larger than",
	} {
		_, err := parse(t, nil, "--env-file="+saved(t, text))
		testenv.Refused(t, err, "--env-file", says)
		if strings.Contains(err.Error(), "hunter2") {
			t.Error(err)
		}
	}
}

func TestAMisspeltVariableIsPointedOut(t *testing.T) {
	for _, name := range []string{"TORPOR_SUBNETT", "oci_registry", "TORPOR_SUBNET", "VK_PEER_ADDR", "TORPOR_LAB_DIR"} {
		t.Setenv(name, "1")
	}
	if got := UnknownVariables(); !slices.Equal(got, []string{"TORPOR_SUBNETT", "oci_registry"}) {
		t.Errorf("%q", got)
	}
}

func TestTheExampleEnvironmentFileWorksWithEveryLineOn(t *testing.T) {
	text := regexp.MustCompile(`(?m)^#(\w)`).ReplaceAllString(string(testenv.Value(os.ReadFile("../../../deploy/torpor.env"))(t)), "$1")
	s := testenv.Value(parse(t, nil, "--env-file="+saved(t, text), "--snapshot-key-file="))(t)
	if len(s.MetricsReaders) != 1 || s.Remote == nil || len(UnknownVariables()) > 0 {
		t.Errorf("%+v, and unknown: %q", s, UnknownVariables())
	}
}
