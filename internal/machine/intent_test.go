package machine

import (
	"bytes"
	"context"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/test/testenv"
)

func TestPodAndImageCombineAsInKubernetes(t *testing.T) {
	from := image.Config{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}, User: "app:staff"}
	as := func(user, group string, command, args []string) Supplies {
		return Supplies{Supplies: guest.Supplies{Workload: &guest.Workload{User: user}}, Group: group, Command: command, Args: args}
	}
	for want, supplies := range map[string]Supplies{
		"entry cmd as app:staff": as("", "", nil, nil),
		"command as app:staff":   as("", "", []string{"command"}, nil),
		"entry args as 7":        as("7", "", nil, []string{"args"}),
		"command args as app:8":  as("", "8", []string{"command"}, []string{"args"}),
		"entry cmd as 7:8":       as("7", "8", nil, nil),
	} {
		if w := supplies.with(from).Workload; strings.Join(w.Args, " ")+" as "+w.User != want {
			t.Errorf("%+v, want %s", w, want)
		}
	}
}

func TestAGuestsWordsCannotBreakItsRecordOrItsPod(t *testing.T) {
	far := time.Date(99999, 1, 1, 0, 0, 0, 0, time.UTC)
	var h heard
	h.take(guest.Status{Restarts: math.MaxUint32, Started: far, Last: guest.Exit{Started: time.Date(2000, 1, 3, 0, 0, 0, 0, time.FixedZone("", 24*3600)), Ended: far, Message: strings.Repeat("é", 1<<20)}})
	if _, err := json.Marshal(h.agent); err != nil || int32(h.agent.Restarts) < 0 || len(h.agent.Last.Message) > guest.MaxMessage {
		t.Errorf("%v, with %d restarts", err, h.agent.Restarts)
	}
}

func TestAConsoleTakesBoundedSpaceAndLosesNoPlace(t *testing.T) {
	path := filepath.Join(t.TempDir(), consoleFile)
	testenv.Must(t, os.WriteFile(path, append(bytes.Repeat([]byte("x"), 3*keptConsole), "end"...), 0o600))
	trimConsole(path)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	var read []byte
	var end int64
	testenv.Must(t, tailConsole(ctx, path, 0, consolePoll, func(offset int64, text []byte) error {
		read, end = append(read, text...), offset+int64(len(text))
		return nil
	}))
	if taken := sparse.Allocated(testenv.Value(os.Stat(path))(t)); taken > keptConsole+1<<16 || end != 3*keptConsole+3 || string(bytes.TrimLeft(read, "x")) != "end" {
		t.Errorf("it takes %d bytes, and %d were read up to %d", taken, len(read), end)
	}
}
