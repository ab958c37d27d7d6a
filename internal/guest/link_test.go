package guest

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// linked runs test with a Link to a fake agent that passes each call to answer.
func linked(t *testing.T, answer func(net.Conn, *Stream, Call), test func(*testing.T, *Link)) {
	synctest.Test(t, func(t *testing.T) {
		agent := func(conn net.Conn) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			mux := NewMux(ctx, conn, func(s *Stream) {
				defer s.Close()
				if call, err := ReceiveValue[Call](s, MaxRequest, nil); err == nil {
					answer(conn, s, call)
				}
			})
			for lines := bufio.NewReader(conn); ; {
				request, err := Receive[Request](lines, MaxRequest, mux, nil)
				if err != nil {
					return
				}
				_ = Send(conn, Status{Version: Version, Seq: request.Seq})
			}
		}
		link := new(Link)
		if err := link.Tell(t.Context(), Call{}); !errors.Is(err, ErrNoAgent) {
			t.Errorf("before an agent has answered: %v", err)
		}
		go link.Follow(t.Context(), func(context.Context) (net.Conn, error) {
			ours, theirs := net.Pipe()
			go agent(theirs)
			return ours, nil
		}, Setup{}, func(Status) {})
		synctest.Wait()
		test(t, link)
	})
}

func echo(_ net.Conn, s *Stream, _ Call) {
	_ = SendValue(s, Answer{})
	for {
		kind, payload, err := s.Receive()
		if err != nil || kind == End {
			_ = SendValue(s, Answer{ExitCode: 7})
			return
		}
		_ = s.Send(kind, payload)
	}
}

type stuck struct{ ctx context.Context }

func (s stuck) Write([]byte) (int, error) { <-s.ctx.Done(); return 0, s.ctx.Err() }

func TestAnyBytesCrossAndNoStreamHoldsUpAnother(t *testing.T) {
	linked(t, echo, func(t *testing.T, link *Link) {
		random := rand.NewChaCha8([32]byte{})
		go func() { _, _ = link.Join(t.Context(), Call{}, Session{Stdin: random, Stdout: stuck{t.Context()}}) }()
		synctest.Wait()

		noise, began := make([]byte, 3<<20), time.Now()
		_, _ = rand.NewChaCha8([32]byte{1}).Read(noise)
		for _, content := range [][]byte{noise, bytes.Repeat([]byte("\n"), 1<<20), bytes.Repeat([]byte("\xdbn\xdbe\xdb\n#"), 1<<18), nil} {
			var got bytes.Buffer
			large := Call{Exec: &Exec{Args: []string{strings.Repeat("x", 2<<20)}}}
			if code, err := link.Join(t.Context(), large, Session{Stdin: bytes.NewReader(content), Stdout: &got}); code != 7 || err != nil || !bytes.Equal(got.Bytes(), content) {
				t.Errorf("%d of %d bytes came back, with %d, %v", got.Len(), len(content), code, err)
			}
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("what was asked for was held back for %s", waited)
		}
	})
}

func TestAHostileAgentCostsACallAndNoMore(t *testing.T) {
	accept := func(s *Stream) { _ = SendValue(s, Answer{}) }
	for says, answer := range map[string]func(net.Conn, *Stream){
		"did not answer within 30s": func(_ net.Conn, s *Stream) { <-s.Context().Done() },
		"longer than 32 KiB": func(_ net.Conn, s *Stream) {
			for range 100 {
				_ = s.Send(valuePart, make([]byte, 1000))
			}
		},
		"is empty":        func(_ net.Conn, s *Stream) { _ = s.Send(valuePart, nil) },
		"out of turn":     func(_ net.Conn, s *Stream) { _ = s.Send(Data, []byte("early")) },
		"malformed frame": func(_ net.Conn, s *Stream) { accept(s); _ = s.Send(Data, nil) },
		"invalid char":    func(_ net.Conn, s *Stream) { _ = s.Send(valueEnd, []byte("}")) },
		"has ended": func(_ net.Conn, s *Stream) {
			accept(s)
			for range 100 * Window { // Send without waiting for acknowledgements.
				_ = s.mux.send(s.mux.ctx, Data, s.id, []byte("x"))
			}
		},
	} {
		linked(t, func(conn net.Conn, s *Stream, call Call) {
			if call.Forward == 0 {
				answer(conn, s)
			} else {
				echo(conn, s, call)
			}
		}, func(t *testing.T, link *Link) {
			out := &slow{}
			if _, err := link.Join(t.Context(), Call{}, Session{Stdout: out}); err == nil || !strings.Contains(err.Error(), says) || out.frames > 2*Window {
				t.Errorf("%v after %d frames, want %q", err, out.frames, says)
			}
			if code, err := link.Join(t.Context(), Call{Forward: 1}, Session{Stdin: strings.NewReader("")}); code != 7 {
				t.Errorf("%s: the next call: %v", says, err)
			}
		})
	}
}

type slow struct{ frames int }

func (s *slow) Write(p []byte) (int, error) {
	s.frames++
	time.Sleep(time.Second)
	return len(p), nil
}

func TestAGuestHasOnlySoManyCalls(t *testing.T) {
	linked(t, echo, func(t *testing.T, link *Link) {
		ctx, cancel := context.WithCancel(t.Context())
		for range maxSessions {
			go func() { _, _ = link.Join(ctx, Call{}, Session{Stdout: io.Discard}) }()
		}
		synctest.Wait()
		if err := link.Tell(t.Context(), Call{}); !strings.Contains(fmt.Sprint(err), "256 sessions") {
			t.Errorf("one more: %v", err)
		}
		if err := link.Tell(t.Context(), Call{Stop: &Stop{}}); err != nil {
			t.Errorf("the node's own: %v", err)
		}
		cancel()
		synctest.Wait()
		if err := link.Tell(t.Context(), Call{}); err != nil {
			t.Errorf("once they have ended: %v", err)
		}
	})
}
