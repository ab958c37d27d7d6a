package snoop

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/host/unixsock"
)

const (
	maxLeaseFile = 32 << 20
	// giveBackFor is how long the node retries releasing a lease. Most leases have expired by then.
	giveBackFor    = 24 * time.Hour
	controlTimeout = 10 * time.Second
)

var giveBackAgain = backoff.Policy{First: tick, Max: 15 * time.Second}

// leaseFile is cocoon-net's lease file. It is reopened for each read, because cocoon-net replaces it
// by renaming.
type leaseFile struct {
	path string
	last os.FileInfo
}

// read returns the leases by MAC. It returns nil if the file is missing, unchanged or incomplete.
func (f *leaseFile) read() (map[string]lease, error) {
	info, err := os.Stat(f.path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil || f.last != nil && os.SameFile(info, f.last) && info.ModTime().Equal(f.last.ModTime()) && info.Size() == f.last.Size() {
		return nil, err
	}
	text, err := textfile.Read(f.path, maxLeaseFile)
	if err != nil {
		return nil, err
	}
	f.last = info
	var entries []json.RawMessage
	if err := json.Unmarshal([]byte(text), &entries); err != nil {
		return nil, fmt.Errorf("%s is not a list of leases, or is half written: %w", f.path, err)
	}
	listed := map[string]lease{}
	for _, entry := range entries {
		// Skip a malformed entry, so that it does not hide the others.
		var l lease
		if json.Unmarshal(entry, &l) != nil {
			continue
		}
		if mac, err := net.ParseMAC(l.MAC); err == nil && l.Expiry.After(listed[mac.String()].Expiry) {
			listed[mac.String()] = l
		}
	}
	return listed, nil
}

// giveBack releases the leases of deleted VMs to cocoon-net, and retries until ctx ends.
func (t *Table) giveBack(ctx context.Context) {
	for failures := 0; giveBackAgain.Sleep(ctx, failures) == nil; {
		t.mu.Lock()
		var left []*nic
		for _, c := range t.byMAC {
			if c.Owner == "" {
				left = append(left, c)
			}
		}
		t.mu.Unlock()
		failed := false
		for _, c := range left {
			var err error
			// Skip a MAC that has a lease again, because its guest has come back.
			if _, has := t.Lookup(mustMAC(c.MAC)); !has && !failed {
				err = t.release(ctx, c.MAC)
			}
			failed = failed || err != nil
			t.mu.Lock()
			if t.byMAC[c.MAC] == c && (!failed || c.Expiry.Before(time.Now())) {
				delete(t.byMAC, c.MAC)
				t.unstored = true
			}
			t.mu.Unlock()
			if err != nil && failures == 0 && ctx.Err() == nil {
				t.config.Log.Warn("cannot give a lease back; retrying", "mac", c.MAC, "error", err)
			}
		}
		failures++
		if !failed {
			failures = 0
		}
	}
}

// mustMAC parses a MAC that is already known to be valid.
func mustMAC(text string) net.HardwareAddr {
	mac, _ := net.ParseMAC(text)
	return mac
}

func absent(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, os.ErrNotExist)
}

// release asks cocoon-net to free a lease. It does nothing on a host that has neither cocoon-net's
// socket nor its lease file.
func (t *Table) release(ctx context.Context, mac string) (err error) {
	if t.config.ControlSocket == "" || absent(t.config.ControlSocket) && absent(t.config.LeaseFile) {
		return nil
	}
	defer func() { t.config.Released(err) }()
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodDelete, "http://cocoon-net/v1/leases/"+mac, nil)
	if err != nil {
		return err
	}
	response, err := unixsock.Transport(t.config.ControlSocket).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 && response.StatusCode != http.StatusNotFound {
		return fmt.Errorf("%s answers %d", t.config.ControlSocket, response.StatusCode)
	}
	return nil
}
