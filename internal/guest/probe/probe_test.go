package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// scripted returns a probe with one result for each second: + passes, - fails, ? cannot be run, and t
// times out.
func scripted(results string, successes, failures int) *Probe {
	return &Probe{Check: Check{Args: []string{results}}, Period: time.Second, Timeout: time.Second / 2, Successes: successes, Failures: failures}
}

func TestVerdictsFollowAKubeletsSchedule(t *testing.T) {
	delayed := scripted("-----", 1, 1)
	delayed.InitialDelay = 3 * time.Second
	for want, c := range map[string]struct {
		set     Set
		started bool
	}{
		"0 unready, 1 ready, 8 unready":  {set: Set{Readiness: scripted("-+-++-+----", 1, 2)}},
		"0 unready, 4 ready":             {set: Set{Readiness: scripted("-+-++-+-+-+", 2, 2)}},
		"0 starting, 2 unready, 2 ready": {set: Set{Startup: scripted("--+--------", 1, 3), Readiness: scripted("+++++++++++", 1, 1), Liveness: scripted("--+++++++++", 1, 1)}},
		"0 starting, 2 killed":           {set: Set{Startup: scripted("---", 1, 3)}},
		"0 ready":                        {set: Set{Startup: scripted("---", 1, 1), Readiness: scripted("+??????????", 1, 1), Liveness: scripted("???????????", 1, 1)}, started: true},
		"4 killed":                       {set: Set{Liveness: scripted("-+-?t", 1, 2)}},
		"3 killed":                       {set: Set{Liveness: delayed}},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			began, last := time.Now(), ""
			var mu sync.Mutex
			var got []string
			note := func(what string) {
				mu.Lock()
				defer mu.Unlock()
				if what != last {
					got, last = append(got, fmt.Sprint(int(time.Since(began).Seconds()), " ", what)), what
				}
			}
			run := Run{Began: began, Started: c.started, Failed: func(*Probe, string) {}, Report: func(v Verdict) {
				note(map[[2]bool]string{{true, true}: "starting", {true, false}: "starting", {false, true}: "unready", {}: "ready"}[[2]bool{v.Starting, v.Unready}])
			}}
			run.Exec = func(ctx context.Context, args []string) error {
				result := args[0][int(time.Since(began).Seconds())]
				if result == 't' {
					<-ctx.Done()
				}
				return map[byte]error{'-': errors.New("no"), '?': ErrNotMade, 't': ErrNotMade}[result]
			}
			if failed, _ := c.set.Watch(ctx, run); failed != nil {
				note("killed")
			}
			if strings.Join(got, ", ") != want {
				t.Errorf("%q, want %s", got, want)
			}
		})
	}
}

func portOf(listener net.Listener) uint16 {
	return netip.MustParseAddrPort(listener.Addr().String()).Port()
}

func TestAPortIsAskedAndNoOneElse(t *testing.T) {
	testenv.Isolated(t)
	elsewhere := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a redirect led the node away") }))
	elsewhere.Listener = testenv.Value(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.2:0"))(t)
	elsewhere.Start()
	defer elsewhere.Close()
	routes := http.NewServeMux()
	routes.HandleFunc("/ok", func(w http.ResponseWriter, r *http.Request) {
		if r.Host != "site" || r.Header.Get("X-Key") != "k" || r.URL.RawQuery != "a=b" {
			w.WriteHeader(http.StatusTeapot)
		}
	})
	routes.HandleFunc("/endless", func(w http.ResponseWriter, r *http.Request) {
		for r.Context().Err() == nil {
			_, _ = w.Write(make([]byte, 4096))
		}
	})
	routes.Handle("/away", http.RedirectHandler(elsewhere.URL, http.StatusFound))
	routes.Handle("/near", http.RedirectHandler("/absent", http.StatusFound))
	routes.Handle("/loop", http.RedirectHandler("/loop", http.StatusFound))
	plain, secure := httptest.NewServer(routes), httptest.NewTLSServer(routes)
	defer plain.Close()
	defer secure.Close()

	headers, target := http.Header{"Host": {"site"}, "X-Key": {"k"}}, Target{Address: netip.MustParseAddr("127.0.0.1")}
	get := func(path string) Check {
		return Check{Protocol: HTTP, Port: portOf(plain.Listener), Path: path, Headers: headers}
	}
	for _, c := range []struct {
		check Check
		says  string
	}{
		{get("/ok?a=b"), ""}, {get("ok?a=b"), ""}, {get("/endless"), ""}, {get("/away"), ""},
		{Check{Protocol: HTTPS, Port: portOf(secure.Listener), Path: "/ok?a=b", Headers: headers}, ""},
		{Check{Protocol: TCP, Port: portOf(plain.Listener)}, ""},
		{get("/ok"), "418"}, {get("/near"), "404"}, {get("/loop"), "redirects"}, {get("@" + elsewhere.Listener.Addr().String()), "404"},
		{Check{Protocol: TCP, Port: 1}, "refused"},
	} {
		if err := target.check(t.Context(), c.check, testenv.Patience); (err == nil) != (c.says == "") || !strings.Contains(fmt.Sprint(err), c.says) {
			t.Errorf("%+v: %v, want %q", c.check, err, c.says)
		}
	}
}

// The test uses etcd, because it serves the health service of the official gRPC library.
func TestARealGRPCServerIsAsked(t *testing.T) {
	testenv.Tools(t)
	const url = "http://127.0.0.1:2379"
	etcd := exec.CommandContext(t.Context(), "etcd", "--data-dir="+t.TempDir(), "--listen-client-urls="+url, "--advertise-client-urls="+url, "--listen-peer-urls=http://127.0.0.1:2380")
	testenv.Start(t, etcd)
	ask := func(service string) error {
		return Target{Address: netip.MustParseAddr("127.0.0.1")}.check(t.Context(), Check{Protocol: GRPC, Port: 2379, Path: service}, testenv.Patience)
	}
	testenv.Eventually(t, func() error { return ask("") })
	testenv.Refused(t, ask("unknown"), `status "5"`)
}
