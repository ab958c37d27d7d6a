package cloudhypervisor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

const recording = "testdata/exchanges-v53.jsonl"

var record = flag.Bool("record", false, "rewrite "+recording+" from the real binary")

// exchange is one recorded request and its results. $DIR stands for the VM's directory.
type exchange struct {
	Call    string          `json:"call"`
	Request json.RawMessage `json:"request,omitempty"`
	Status  int             `json:"status"`
	Answer  json.RawMessage `json:"answer,omitempty"`
	// Files has the sizes of what a snapshot wrote.
	Files map[string]int64 `json:"files,omitempty"`
	// Events is what the event monitor wrote afterwards, where that is awaited.
	Events string `json:"events,omitempty"`
}

// script runs every operation of the driver. It calls awaitGuest wherever a real guest must have
// booted.
func script(r *rig, awaitGuest, removed func()) {
	ctx := r.Context()
	wantState := func(want vm.State) {
		r.Helper()
		if got, err := r.vm.State(ctx); got != want {
			r.Fatalf("state %d (%v), want %d", got, err, want)
		}
	}
	twice := func(do func() error) {
		r.Helper()
		r.must(errors.Join(do(), do()))
	}

	unbootable := r.spec
	unbootable.Kernel = filepath.Join(r.spec.Dir, "empty")
	r.must(os.WriteFile(unbootable.Kernel, nil, 0o600))
	_, err := r.driver.Boot(ctx, unbootable)
	testenv.Refused(r, err, "vm.boot: 500")

	r.spec.NICs = []vm.NIC{nic(1)}
	r.boot()
	twice(func() error { return r.vm.Resume(ctx) })
	awaitGuest()

	twice(func() error { return r.vm.AddNIC(ctx, nic(2)) })
	r.must(r.vm.RemoveNIC(ctx, nic(1).MAC))
	removed()
	r.must(r.vm.RemoveNIC(ctx, nic(1).MAC))

	// The guest keeps its second NIC, which is restored on the tap that the first one freed.
	r.spec.NICs = []vm.NIC{{Tap: nic(1).Tap, MAC: nic(2).MAC}}
	r.must(r.vm.Pause(ctx))
	r.cycle()
	wantState(vm.Paused)
	if _, err := os.Stat(filepath.Join(r.spec.Dir, stateFile)); err != nil {
		r.Error(err)
	}
	r.must(r.vm.Resume(ctx))
	awaitGuest()
	r.must(r.vm.Stop(ctx))
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

func (r *rig) describe(request *http.Request) exchange {
	var body []byte
	if request.GetBody != nil {
		body = testenv.Value(io.ReadAll(testenv.Value(request.GetBody())(r)))(r)
	}
	return exchange{Call: request.Method + " " + strings.TrimPrefix(request.URL.Path, "/api/v1/"), Request: r.generalise(body)}
}

func (r *rig) generalise(text []byte) []byte {
	return bytes.ReplaceAll(text, []byte(r.spec.Dir), []byte("$DIR"))
}

func TestExchangesWithTheRealBinary(t *testing.T) {
	r := realRig(t)
	r.plug(nic(1), nic(2))

	var seen []exchange
	r.driver.connect = func(path string) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			e := r.describe(request)
			response, err := unixsock.Transport(path).RoundTrip(request)
			if err != nil {
				return nil, err
			}
			answer := testenv.Value(io.ReadAll(response.Body))(t)
			r.must(response.Body.Close())
			e.Status, e.Answer, response.Body = response.StatusCode, r.generalise(answer), io.NopCloser(bytes.NewReader(answer))
			if e.Call == "PUT vm.snapshot" {
				e.Files = map[string]int64{}
				for _, file := range testenv.Value(os.ReadDir(r.vm.work(exchangeDir)))(t) {
					e.Files[file.Name()] = testenv.Value(file.Info())(t).Size()
				}
			}
			seen = append(seen, e)
			return response, nil
		})
	}
	var ids []string
	script(r, func() { ids = append(ids, r.bootID()) }, func() {
		seen[len(seen)-1].Events = string(testenv.Value(os.ReadFile(filepath.Join(r.spec.Dir, eventsFile)))(t))
	})
	if ids[0] != ids[1] {
		t.Fatal("the guest lost its memory")
	}
	if *record {
		var lines bytes.Buffer
		for _, e := range seen {
			r.must(json.NewEncoder(&lines).Encode(e))
		}
		r.must(os.WriteFile(recording, lines.Bytes(), 0o644))
	}
}

func recorded(t *testing.T) (exchanges []exchange) {
	for line := range bytes.Lines(testenv.Value(os.ReadFile(recording))(t)) {
		var e exchange
		testenv.Must(t, json.Unmarshal(line, &e))
		exchanges = append(exchanges, e)
	}
	return exchanges
}

// stub returns a program that reports the given version and does nothing else.
func stub(t *testing.T, version string) string {
	path := filepath.Join(t.TempDir(), "cloud-hypervisor")
	text := "#!/bin/sh\n[ \"$1\" = --version ] && exec echo '" + version + "'\nexec /bin/sleep 600\n"
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o755))
	return path
}

func TestReplayOfTheRealBinary(t *testing.T) {
	r, left := newRig(t, stub(t, "cloud-hypervisor v53.0.0")), recorded(t)
	testenv.Isolated(t)
	r.driver.devices, r.driver.privateRAM = nil, false
	r.plug(nic(1), nic(2))
	r.must(errors.Join(os.WriteFile(r.spec.Kernel, nil, 0o600), os.WriteFile(r.spec.Initramfs, nil, 0o600)))
	r.driver.connect = func(string) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			got := r.describe(request)
			if len(left) == 0 {
				t.Fatalf("the real binary was never sent %s here", got.Call)
			}
			e := left[0]
			left = left[1:]
			if got.Call != e.Call || !bytes.Equal(got.Request, e.Request) {
				t.Fatalf("sent %s %s\nrecorded %s %s\n`make record-cloud-hypervisor` records anew", got.Call, got.Request, e.Call, e.Request)
			}
			for name, size := range e.Files {
				r.must(os.WriteFile(filepath.Join(r.spec.Dir, workDir, exchangeDir, name), make([]byte, size), 0o600))
			}
			r.must(os.WriteFile(filepath.Join(r.spec.Dir, eventsFile), []byte(e.Events), 0o600))
			return &http.Response{StatusCode: e.Status, Body: io.NopCloser(bytes.NewReader(e.Answer))}, nil
		})
	}
	script(r, func() {}, func() {})
	if len(left) > 0 {
		t.Errorf("%s was never sent", left[0].Call)
	}
}

func TestAPauseThatFailsHalfWayIsFinishedAndUndone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		state, stopped, slowUntil := "Running", false, time.Now().Add(time.Minute)
		i := &instance{&vmproc.Process{Dir: t.TempDir()}, client{roundTripper(func(request *http.Request) (*http.Response, error) {
			status := http.StatusOK
			switch action := path.Base(request.URL.Path); {
			case action == "vm.pause" && time.Now().Before(slowUntil):
				stopped, status = true, http.StatusInternalServerError
			case action == "vm.pause":
				state = "Paused"
			case action == "vm.resume" && state == "Running":
				status = http.StatusInternalServerError
			case action == "vm.resume":
				state, stopped = "Running", false
			}
			return &http.Response{StatusCode: status, Body: io.NopCloser(strings.NewReader(`{"state":"` + state + `"}`))}, nil
		})}}
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		testenv.Refused(t, i.Pause(ctx), "vm.pause: 500")
		if got, _ := i.State(t.Context()); got != vm.Paused {
			t.Error("a stopped guest passes for a running one")
		}
		testenv.Must(t, i.Resume(t.Context()))
		if got, _ := i.State(t.Context()); got != vm.Running || stopped {
			t.Errorf("state %d, stopped: %t", got, stopped)
		}
	})
}

func TestOnlyTheSupportedVersionsAreUsed(t *testing.T) {
	for _, said := range []string{"cloud-hypervisor v52.0.0", "cloud-hypervisor v54.0", "cloud-hypervisor v530.0"} {
		_, err := New(t.Context(), stub(t, said))
		testenv.Refused(t, err, strings.TrimPrefix(said, "cloud-hypervisor v"), "supports v53.0")
	}
	_, err := New(t.Context(), stub(t, "QEMU emulator version 9.0.0"))
	testenv.Refused(t, err, "does not report")

	d := testenv.Value(New(t.Context(), stub(t, "cloud-hypervisor v53.1-7-gabcdef")))(t)
	for says, change := range map[string]func(*vm.Platform){
		"hypervisor":   func(p *vm.Platform) { p.Hypervisor = "qemu" },
		"version":      func(p *vm.Platform) { p.Version = "52.0" },
		"processor":    func(p *vm.Platform) { p.CPU = "host-Another-6-85" },
		"address bits": func(p *vm.Platform) { p.AddressBits++ },
		`"avx1024"`:    func(p *vm.Platform) { p.Features += " avx1024" },
	} {
		saved := d.Platform()
		change(&saved)
		testenv.Refused(t, d.CanRestore(saved), vm.ErrIncompatible.Error(), says)
	}
	older := d.Platform()
	older.Version, older.CPU, older.Features = "53.0.0", older.CPU+"0", "sse2"
	older.AddressBits, older.TSCKHz = 0, 0
	testenv.Must(t, d.CanRestore(older))
}

func TestOnlyATSCFrequencyThatKVMCannotGiveIsRefused(t *testing.T) {
	d := testenv.Value(New(t.Context(), stub(t, "cloud-hypervisor v53.0")))(t).(*driver)
	for _, c := range []struct {
		host    hostTSC
		saved   int
		refused bool
	}{
		{hostTSC{kHz: 3_000_000}, 2_500_000, true},
		{hostTSC{kHz: 3_000_000}, 2_999_249, true},
		{hostTSC{kHz: 3_000_000}, 2_999_250, false},
		{hostTSC{kHz: 3_000_000}, 3_500_000, false},
		{hostTSC{kHz: 3_000_000}, 0, false},
		{hostTSC{kHz: 3_000_000, scales: true}, 2_500_000, false},
		{hostTSC{}, 2_500_000, false},
	} {
		saved := d.Platform()
		d.tsc, saved.TSCKHz = c.host, c.saved
		if err := d.CanRestore(saved); errors.Is(err, vm.ErrIncompatible) != c.refused || c.refused && !strings.Contains(err.Error(), "TSC frequency") {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
