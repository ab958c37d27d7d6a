package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

// python and javaScript run the scripts under testdata with the official clients.
func (g *guest) python(mode string) *session {
	cache := testenv.Tools(g)
	testenv.Require(g, cache.CheckClients())
	return g.converse(cache.PythonClient(g.ctx, "testdata/client.py", g.pod.Name, mode), false)
}

func (g *guest) javaScript(mode string) *session {
	cache := testenv.Tools(g)
	testenv.Require(g, cache.CheckClients())
	return g.converse(cache.JavaScriptClient(g.ctx, "testdata/client.cjs", g.pod.Name, mode), false)
}

// wantTranscript waits for a script's end, and compares all that it said.
func (s *session) wantTranscript(lines ...string) {
	s.Helper()
	code := s.exitCode()
	if got, want := s.expect("(?s).*"), strings.Join(lines, "\n")+"\n"; got != want || code != 0 {
		s.Errorf("%s ended with %d and said:\n%s\nwant:\n%s", filepath.Base(s.cmd.Args[1]), code, got, want)
	}
}

// wantClientsToWork is for the guest of TestKubectlReachesIntoAGuest.
func (g *guest) wantClientsToWork() {
	g.python("sessions").wantTranscript(
		"v5 exec: out typed err 3", "v5 terminal: 31 99 0", "v5 attach: heard python v5",
		"v4 exec: out typed err 3", "v4 terminal: 31 99 0", "v4 attach: heard python v4",
		"port-forward: 200 local", "echo: True", "closed port: True")
	g.javaScript("sessions").wantTranscript("exec: out typed err 3", "true: Success", "attach: heard javascript", "port-forward: 200 local", "closed port: true")
	g.awaitSh("cat /dev/shm/sent-v5 /dev/shm/sent-v4", "200000\n200000")
}

// Not in parallel with others, since it kills the daemon.
func TestASessionThatIsCutShortIsNeverASuccess(t *testing.T) {
	r := newRig(t)
	// The guest's tar stops after one whole file, where an archive may seem complete.
	g := r.create("cut", "node-2", script(`
		mkdir -p /usr/local/bin /files; cd /usr/local/bin; echo 1 >/files/one; echo 2 >/files/two
		printf '#!/bin/sh\necho >>/dev/shm/hanging; exec sleep 9999' >hang
		printf '#!/bin/sh\n/bin/tar "$@" | head -c 1536; exec hang' >tar
		chmod +x hang tar; while read line; do echo "heard $line"; done`), r.withContainer("stdin: true"))
	local := t.TempDir()
	restart := func(how string) func() {
		return func() {
			r.run("torpor-lab", "node", how, "node-2")
			r.run("torpor-lab", "node", "start", "node-2")
		}
	}

	for n, c := range []struct {
		name, says string
		cut        func()
	}{
		{"the daemon is killed", "the connection to the node was lost", restart("kill")},
		{"the daemon is stopped", "the connection to the node was lost|its node restarted", restart("stop")},
		{"the VM hibernates", "the VM hibernated", func() { g.hibernate(); g.wake() }},
		{"the VM ends", "the VM hibernated or stopped|the connection to the guest has ended", func() { r.run("torpor-lab", "kill-vm", "default/cut") }},
	} {
		g.await("ready", "")
		g.awaitAgent()
		g.sh(": >/dev/shm/hanging")
		var kubectls []*session
		for _, websockets := range []string{"true", "false"} {
			for _, args := range [][]string{
				{"exec", "cut", "--", "hang"}, {"cp", "cut:/files", t.TempDir()}, {"cp", local, "cut:/tmp/copy"}, {"attach", "-i", "cut"},
			} {
				cmd := exec.CommandContext(r.ctx, "kubectl", args...)
				cmd.Env = append(os.Environ(), "KUBECTL_REMOTE_COMMAND_WEBSOCKETS="+websockets)
				kubectls = append(kubectls, r.converse(cmd, false))
			}
			kubectls[len(kubectls)-1].insist(websockets, "heard "+websockets)
		}
		// The other clients are slow to start. They see one cut without a status, and one with.
		hanging, python, javaScript := 6, (*session)(nil), (*session)(nil)
		if n%2 == 0 {
			hanging, python, javaScript = 9, g.python("hang"), g.javaScript("hang")
		}
		g.awaitSh("wc -l </dev/shm/hanging", fmt.Sprint(hanging))

		c.cut()
		for _, s := range kubectls {
			code := s.exitCode()
			if _, err := s.find(c.says); code == 0 || err != nil {
				t.Errorf("%s: kubectl %q with %s ends with %d (%v)", c.name, s.cmd.Args[1:], s.cmd.Env[len(s.cmd.Env)-1], code, err)
			}
		}
		if python != nil {
			python.wantTranscript("failure", "failure")
			javaScript.wantTranscript("failure")
		}
	}
}
