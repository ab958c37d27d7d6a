package statedir

import (
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/test/testenv"
)

func TestADamagedFileIsSetAsideAndANewerOneIsRefused(t *testing.T) {
	for text, says := range map[string]string{
		`{"version": 1, "lea`: "",
		``:                    "",
		`{"version": 1, "leases": [{"owner": "a", "mac": "none"}]}`: "",
		`{"version": 2}`: "newer release",
	} {
		path := filepath.Join(t.TempDir(), "leases.json")
		testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := OpenOrRebuild(path, slog.New(slog.DiscardHandler), func() (*dhcp.Pool, error) {
			return dhcp.OpenPool(path, netip.MustParsePrefix("10.213.0.0/20"))
		})
		if says != "" {
			testenv.Refused(t, err, says)
			testenv.Value(os.Stat(path))(t)
			continue
		}
		testenv.Must(t, err)
		if string(testenv.Value(os.ReadFile(path+".damaged"))(t)) != text {
			t.Errorf("%q was not kept", text)
		}
	}
}
