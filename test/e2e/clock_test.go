package e2e

import (
	"encoding/binary"
	"net"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// setClockBack sets the guest's clock back by an hour, as a long pause or drift would.
func setClockBack(g *rig.Guest) { g.Sh(`date -s @$(($(date +%s) - 3600))`) }

// clockError asks a guest's kernel for its time by ICMP, and returns how wrong the first answer is. The kernel answers as
// soon as the packet arrives, so the answer shows whether the clock was corrected too late.
func clockError(r *rig.Rig, address string, askAgain time.Duration) time.Duration {
	r.Helper()
	const day, answerLength, answeredAt = 24 * time.Hour, 20, 16
	conn := testenv.Value(net.DialIP("ip4:icmp", nil, &net.IPAddr{IP: net.ParseIP(address)}))(r)
	defer conn.Close()
	request := testenv.Value((&icmp.Message{Type: ipv4.ICMPTypeTimestamp, Body: &icmp.RawBody{Data: make([]byte, 16)}}).Marshal(nil))(r)
	began, answer := time.Now(), make([]byte, 128)
	for due := began; time.Since(began) < testenv.Patience; {
		if !time.Now().Before(due) {
			due = time.Now().Add(askAgain)
			testenv.Must(r, conn.SetReadDeadline(due))
			_, _ = conn.Write(request) // The address may not be reachable yet.
		}
		n, _, err := conn.ReadFrom(answer)
		if err != nil || n != answerLength || answer[0] != byte(ipv4.ICMPTypeTimestampReply) {
			continue
		}
		// The answer has only the time of day, so take the nearest day. A right time lies between began and now.
		said := began.Truncate(day).Add(time.Duration(binary.BigEndian.Uint32(answer[answeredAt:])) * time.Millisecond)
		said = said.Add(began.Sub(said).Round(day))
		return max(began.Sub(said), time.Until(said), 0)
	}
	r.Fatal("the guest does not say its time")
	return 0
}

func wantRightTime(r *rig.Rig, address string, askAgain time.Duration) {
	r.Helper()
	if off := clockError(r, address, askAgain); off > time.Second {
		r.Errorf("in its first answer, the guest's clock is %s off", off)
	}
}
