package durable_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/test/testenv"
)

type doc struct {
	Version int    `json:"version"`
	Text    string `json:"text"`
}

func TestAFailedWriteKeepsTheOldFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "doc")
	testenv.Must(t, durable.Write(path, doc{1, "old"}))
	testenv.Must(t, os.Symlink("/dev/full", path+".tmp"))
	testenv.Refused(t, durable.Write(path, doc{1, "new"}), "no space")
	if got := testenv.Value(durable.Read[doc](path, 1))(t); got.Text != "old" {
		t.Errorf("%+v", got)
	}
	testenv.Must(t, durable.Write(path, doc{1, "new"}))
}

func TestDecodeNamesWhatIsWrong(t *testing.T) {
	for text, says := range map[string]string{
		``:                                     "not valid JSON",
		`{"text":"x"}`:                         "no format version",
		`null`:                                 "no format version",
		`{"version":2,"text":["new layout"]}`:  "newer release",
		`{"version":1,"text":7}`:               "not a version 1 document",
		strings.Repeat("[", 100_000):           "not valid JSON",
		strings.Repeat(" ", durable.MaxSize+1): "limit",
	} {
		_, err := durable.Decode[doc]([]byte(text), 1)
		testenv.Refused(t, err, says)
	}
}
