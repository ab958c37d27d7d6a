package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// runPython runs testdata/client.py, which uses the official Python client.
func runPython(g *rig.Guest, mode string) *rig.Session {
	cache := testenv.Tools(g)
	testenv.Require(g, cache.CheckClients())
	return g.StartSession(cache.PythonClient(g.Ctx, "testdata/client.py", g.Pod.Name, mode), false)
}

// runJavaScript runs testdata/client.cjs, which uses the official JavaScript client.
func runJavaScript(g *rig.Guest, mode string) *rig.Session {
	cache := testenv.Tools(g)
	testenv.Require(g, cache.CheckClients())
	return g.StartSession(cache.JavaScriptClient(g.Ctx, "testdata/client.cjs", g.Pod.Name, mode), false)
}

// wantTranscript waits for a script to end, and checks its whole output.
func wantTranscript(s *rig.Session, lines ...string) {
	s.Helper()
	code := s.ExitCode()
	if got, want := s.Expect("(?s).*"), strings.Join(lines, "\n")+"\n"; got != want || code != 0 {
		s.Errorf("%s ended with %d and said:\n%s\nwant:\n%s", filepath.Base(s.Cmd.Args[1]), code, got, want)
	}
}

// wantClientsToWork runs the official clients against the guest of TestKubectlReachesIntoAGuest.
func wantClientsToWork(g *rig.Guest) {
	wantTranscript(runPython(g, "sessions"),
		"v5 exec: out typed err 3", "v5 terminal: 31 99 0", "v5 attach: heard python v5",
		"v4 exec: out typed err 3", "v4 terminal: 31 99 0", "v4 attach: heard python v4",
		"port-forward: 200 local", "echo: True", "closed port: True")
	wantTranscript(runJavaScript(g, "sessions"), "exec: out typed err 3", "true: Success", "attach: heard javascript", "port-forward: 200 local", "closed port: true")
	g.AwaitSh("cat /dev/shm/sent-v5 /dev/shm/sent-v4", "200000\n200000")
}

// This test kills the daemon, so it cannot run in parallel.
func TestASessionThatIsCutShortIsNeverASuccess(t *testing.T) {
	r := rig.New(t)
	// The guest's tar hangs after one whole file, where a truncated archive could pass for a complete one.
	g := r.Create("cut", "node-2", rig.Script(`
		mkdir -p /usr/local/bin /files; cd /usr/local/bin; echo 1 >/files/one; echo 2 >/files/two
		printf '#!/bin/sh\necho >>/dev/shm/hanging; exec sleep 9999' >hang
		printf '#!/bin/sh\n/bin/tar "$@" | head -c 1536; exec hang' >tar
		chmod +x hang tar; while read line; do echo "heard $line"; done`), r.WithContainer("stdin: true"))
	local := t.TempDir()
	restart := func(how string) func() {
		return func() {
			r.Run("torpor-lab", "node", how, "node-2")
			r.Run("torpor-lab", "node", "start", "node-2")
		}
	}

	for n, c := range []struct {
		name, says string
		cut        func()
	}{
		{"the daemon is killed", "the connection to the node was lost", restart("kill")},
		{"the daemon is stopped", "the connection to the node was lost|its node restarted", restart("stop")},
		{"the VM hibernates", "the VM hibernated", func() {
			g.Hibernate()
			g.Wake()
		}},
		{"the VM ends", "the VM hibernated or stopped|the connection to the guest has ended", func() { r.Run("torpor-lab", "kill-vm", "default/cut") }},
	} {
		g.Await("ready", "")
		g.AwaitAgent()
		g.Sh(": >/dev/shm/hanging")
		var kubectls []*rig.Session
		for _, websockets := range []string{"true", "false"} {
			for _, args := range [][]string{
				{"exec", "cut", "--", "hang"}, {"cp", "cut:/files", t.TempDir()}, {"cp", local, "cut:/tmp/copy"}, {"attach", "-i", "cut"},
			} {
				cmd := exec.CommandContext(r.Ctx, "kubectl", args...)
				cmd.Env = append(os.Environ(), "KUBECTL_REMOTE_COMMAND_WEBSOCKETS="+websockets)
				kubectls = append(kubectls, r.StartSession(cmd, false))
			}
			kubectls[len(kubectls)-1].SendUntil(websockets, "heard "+websockets)
		}
		// The official clients are slow to start, so they see only one cut that sends no status and one that does.
		hanging := 6
		python := (*rig.Session)(nil)
		javaScript := (*rig.Session)(nil)
		if n%2 == 0 {
			hanging = 9
			python = runPython(g, "hang")
			javaScript = runJavaScript(g, "hang")
		}
		g.AwaitSh("wc -l </dev/shm/hanging", fmt.Sprint(hanging))

		c.cut()
		for _, s := range kubectls {
			code := s.ExitCode()
			if _, err := s.Find(c.says); code == 0 || err != nil {
				t.Errorf("%s: kubectl %q with %s ends with %d (%v)", c.name, s.Cmd.Args[1:], s.Cmd.Env[len(s.Cmd.Env)-1], code, err)
			}
		}
		if python != nil {
			wantTranscript(python, "failure", "failure")
			wantTranscript(javaScript, "failure")
		}
	}
}
