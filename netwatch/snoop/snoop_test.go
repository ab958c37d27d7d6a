package snoop

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/test/testenv"
)

var desk, other = net.HardwareAddr{2, 0, 0, 0, 0, 1}, net.HardwareAddr{2, 0, 0, 0, 0, 2}

type rig struct {
	*testing.T
	*Table
	stop func()
}

func start(t *testing.T, dir string, released func(error)) rig {
	config := Config{Path: dir + "/lent.json", LeaseFile: dir + "/net/leases.json", Log: slog.New(slog.DiscardHandler), Released: released}
	if released != nil {
		config.ControlSocket = dir + "/control.sock"
	}
	table := testenv.Value(Open(config))(t)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { table.Run(ctx) })
	r := rig{t, table, func() { cancel(); running.Wait() }}
	t.Cleanup(r.stop)
	return r
}

func reply(kind dhcpv4.MessageType, to net.HardwareAddr, address string) []byte {
	message, _ := dhcpv4.New(dhcpv4.WithMessageType(kind), dhcpv4.WithHwAddr(to), dhcpv4.WithYourIP(net.ParseIP(address)), dhcpv4.WithLeaseTime(600),
		dhcpv4.WithOption(dhcpv4.OptServerIdentifier(net.IP{10, 9, 0, 1})))
	message.OpCode = dhcpv4.OpcodeBootReply
	return message.ToBytes()
}

func (r rig) ack(to net.HardwareAddr, address string) {
	r.HandleReply(to, reply(dhcpv4.MessageTypeAck, to, address))
}

func (r rig) want(mac net.HardwareAddr, want, after string) {
	r.Helper()
	if got, has := r.Lookup(mac); has != (want != "") || has && got.String() != want {
		r.Errorf("after %s the address is %s, want %q", after, got, want)
	}
}

func TestOnlyAnAcknowledgementToTheCardIsALease(t *testing.T) {
	r, changes := start(t, t.TempDir(), nil), 0
	r.Admit("desk", "lan0", desk, false)
	defer r.Subscribe(desk, func() { changes++ })()
	whole := reply(dhcpv4.MessageTypeAck, desk, "10.9.0.4")
	for what, message := range map[string][]byte{
		"an offer": reply(dhcpv4.MessageTypeOffer, desk, "10.9.0.4"), "another's": reply(dhcpv4.MessageTypeAck, other, "10.9.0.4"), "half of one": whole[:100], "nothing": nil,
		"no address": reply(dhcpv4.MessageTypeAck, desk, "0.0.0.0"), "loopback": reply(dhcpv4.MessageTypeAck, desk, "127.0.0.1"),
	} {
		r.HandleReply(desk, message)
		r.want(desk, "", what)
	}
	r.HandleReply(desk, whole)
	r.HandleReply(desk, bytes.Replace(reply(dhcpv4.MessageTypeNak, desk, "0.0.0.0"), []byte{10, 9, 0, 1}, []byte{10, 9, 0, 2}, 1))
	r.want(desk, "10.9.0.4", "an acknowledgement, and another server's refusal")
	r.HandleReply(desk, reply(dhcpv4.MessageTypeNak, desk, "0.0.0.0"))
	r.want(desk, "", "a refusal")
	if changes != 2 {
		t.Errorf("%d changes were announced", changes)
	}
}

func TestARunningGuestKeepsItsAddressAndAHibernatedOneMayLoseIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		r := start(t, dir, nil)
		r.Admit("desk", "lan0", desk, false)
		r.Admit("other", "lan0", other, false)
		r.ack(desk, "10.9.0.4")
		r.ack(other, "10.9.0.4")
		r.want(other, "", "a running guest's address was leased again")
		r.MarkStopped("desk")
		time.Sleep(2 * tick)
		r.want(desk, "", "it hibernated")
		r.want(other, "10.9.0.4", "its holder hibernated")

		r.stop()
		time.Sleep(time.Hour)
		r = start(t, dir, nil)
		if !r.Admit("other", "lan0", other, true).IsValid() || r.Admit("other", "lan0", other, false).IsValid() {
			t.Error("an expired lease must hold for a guest that has run on, and only for that")
		}
		r.ack(other, "10.9.0.5")
		if r.Admit("other", "lan1", other, true).IsValid() {
			t.Error("a lease holds on another network")
		}
	})
}

func TestTheLeaseFileIsFollowedWhateverItHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		r := start(t, dir, nil)
		r.Admit("desk", "lan0", desk, false)
		entry := func(address string, left time.Duration) string {
			return fmt.Sprintf(`{"mac":%q,"ip":%q,"expiry":%q}`, desk, address, time.Now().Add(left).Format(time.RFC3339))
		}
		write := func(text string) {
			path := r.config.LeaseFile
			testenv.Must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path+".new", []byte(text), 0o600), os.Rename(path+".new", path)))
			time.Sleep(2 * tick)
		}
		good := "[" + entry("10.9.0.4", time.Hour) + "]"
		for _, c := range [][2]string{
			{"null", ""}, {"", ""}, {good[:30], ""}, {"[" + entry("10.9.0.3", -time.Second) + "]", ""}, {`{"a":1}`, ""}, {strings.Repeat("[", 1<<20), ""},
			{good, "10.9.0.4"}, {good[:30], "10.9.0.4"}, {"null", "10.9.0.4"},
			{"\ufeff[\r\n7, null, " + entry("::1", 9*time.Hour)[:20] + `"},` + entry("10.9.0.5", 2*time.Hour) + "," + entry("10.9.0.6", time.Hour) + "]\r\n", "10.9.0.5"},
		} {
			write(c[0])
			r.want(desk, c[1], fmt.Sprintf("%.60q", c[0]))
		}

		// An unchanged entry of the lease file must not override a newer reply seen on the tap.
		stale := "[" + entry("10.9.0.5", 24*time.Hour)
		write(stale + "]")
		r.ack(desk, "10.9.0.7")
		write(stale + ",{}]")
		r.want(desk, "10.9.0.7", "another entry changed")
		r.HandleReply(desk, reply(dhcpv4.MessageTypeNak, desk, "0.0.0.0"))
		if r.Admit("desk", "lan0", desk, true).IsValid() || r.Admit("desk", "lan1", desk, true).IsValid() {
			t.Error("the entry counts after a refusal, or on another network")
		}
	})
}

func TestALeaseIsGivenBackWhenTheServerListens(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	listener := testenv.Value(unixsock.Listen(dir + "/control.sock"))(t)
	defer listener.Close()
	var asked, failed, done atomic.Int32
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if request.Method != http.MethodDelete || request.URL.Path != "/v1/leases/"+desk.String() || asked.Add(1) == 1 {
				w.WriteHeader(http.StatusInternalServerError)
			} else {
				w.WriteHeader(http.StatusNoContent)
			}
		}))
	}()
	released := func(err error) { map[bool]*atomic.Int32{true: &done, false: &failed}[err == nil].Add(1) }
	r := start(t, dir, released)
	r.Admit("desk", "lan0", desk, false)
	r.Admit("other", "lan0", other, false)
	r.Retain(func(owner string) bool { return owner == "other" })
	r.stop()
	start(t, dir, released)
	testenv.Eventually(t, func() error {
		if stored, _ := os.ReadFile(dir + "/lent.json"); done.Load() != 1 || failed.Load() != 1 || strings.Contains(string(stored), desk.String()) {
			return fmt.Errorf("%d releases and %d failures leave %s", done.Load(), failed.Load(), stored)
		}
		return nil
	})
}

func TestAStoredTableOpensAndANewerIsRefused(t *testing.T) {
	stored := string(testenv.Value(os.ReadFile("testdata/lent-v1.json"))(t))
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		testenv.Must(t, os.WriteFile(dir+"/lent.json", []byte(stored), 0o600))
		r := start(t, dir, nil)
		if got := r.Admit("desk", "lan0", desk, false); got.String() != "10.9.0.4" {
			t.Error(got)
		}
		r.stop()
		testenv.Must(t, os.WriteFile(dir+"/lent.json", []byte(strings.Replace(stored, `"version": 1`, `"version": 2`, 1)), 0o600))
		_, err := Open(r.config)
		testenv.Refused(t, err, "newer release")
	})
}
