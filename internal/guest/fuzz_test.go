package guest

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"testing"
	"time"
)

// The node has one stream open, with the id 1, and reads it as it reads the answer to a call.
func FuzzWhatAGuestSendsIsPaidForOrWasAskedFor(f *testing.F) {
	status := []byte(`{"seq":1,"bootId":"b","command":"running","others":[{"name":"side","command":"exited","last":{"message":"m"}}]}` + "\n")
	for _, seed := range [][]byte{
		status,
		slices.Concat(appendFrame(nil, valuePart, 1, []byte(`{"pro`)), appendFrame(nil, valueEnd, 1, []byte(`blem":"p"}`)), status),
		slices.Concat(appendFrame(nil, clock, 1<<62, nil), appendFrame(nil, opening, 2, nil), appendFrame(nil, acknowledged, 1, nil), appendFrame(nil, closing, 1, nil)),
		bytes.Repeat(appendFrame(nil, Data, 1, []byte("\n\xdb")), 2*Window),
		[]byte("#\n#d\xdb\n{\n\n"),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		mux := NewMux(t.Context(), io.Discard, nil)
		mux.OnClock = func(time.Time) {}
		stream, paid := mux.add(1), 0
		lines := bufio.NewReaderSize(bytes.NewReader(sent), 64)
		for {
			status, err := Receive[Status](lines, maxStatus, mux, func(n int) error {
				paid += n
				return nil
			})
			if err != nil {
				break
			}
			if paid == 0 || len(status.Containers()) != 1+len(status.Others) {
				t.Fatalf("the status %+v was free", status)
			}
		}
		if len(mux.streams) > 1 || len(stream.inbox) > Window {
			t.Fatalf("the guest has made the node keep %d streams, and %d frames", len(mux.streams), len(stream.inbox))
		}
		// Only a window of frames, and those that may be late for a closed stream, are free.
		whole := sent[:bytes.LastIndexByte(sent, '\n')+1]
		if bytes.IndexByte(whole, frameMark) < 0 && paid < len(whole) || len(whole)-paid > (5*Window+1)*maxFrame {
			t.Fatalf("the guest has paid for %d of %d bytes", paid, len(whole))
		}
		mux.Reset()
		_, _ = ReceiveValue[Answer](stream, maxStatus, nil) // It may fail, and must return.
	})
}
