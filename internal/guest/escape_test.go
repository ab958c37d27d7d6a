package guest

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestEscapingIsThatOfTheReleasedProtocol(t *testing.T) {
	replace := func(data []byte, from, to string) []byte { return bytes.ReplaceAll(data, []byte(from), []byte(to)) }
	random, alphabet := rand.New(rand.NewPCG(1, 2)), "\n\xdbne\x0b\xda\x8a\x00\x01\xffabcdefghijklm"
	for range 20000 {
		data := make([]byte, random.IntN(50))
		for n := range data {
			data[n] = alphabet[random.IntN(len(alphabet))]
		}
		line := appendEscaped([]byte("#"), data)[1:]
		if !bytes.Equal(line, replace(replace(data, "\xdb", "\xdbe"), "\n", "\xdbn")) || !bytes.Equal(unescape(line), data) {
			t.Fatalf("%q is sent as %q, and read as %q", data, line, unescape(line))
		}
		if got := unescape(data); !bytes.Equal(got, replace(replace(data, "\xdbn", "\n"), "\xdbe", "\xdb")) {
			t.Fatalf("%q is read as %q", data, got)
		}
	}
}
