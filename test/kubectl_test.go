package test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// libraryIdleLimit is when virtual-kubelet ends a session unless it is told otherwise.
const libraryIdleLimit = 30 * time.Second

func TestKubectlReachesIntoAGuest(t *testing.T) {
	t.Parallel()
	top := newRig(t)
	g := top.create("inside", "node-1", script(`
		echo local >/dev/shm/index.html; httpd -p 127.0.0.1:81 -h /dev/shm; nc -ll -p 82 -e cat &
		while read line; do echo "heard $line"; echo "noted $line" >&2; done`), top.withContainer("stdin: true"))
	g.await("ready", "")
	step := func(name string, do func(t *testing.T, g *guest)) {
		t.Run(name, func(t *testing.T) { do(t, &guest{newRig(t), g.pod}) })
	}

	g.setClockBack()
	idleShell, idleConn := top.begin("exec", "inside", "-it", "--", "sh"), testenv.Value(new(net.Dialer).DialContext(top.ctx, "tcp", g.forward(82)))(t)
	defer idleConn.Close()
	echo := func(t *testing.T) {
		testenv.Value(io.WriteString(idleConn, "echo\n"))(t)
		testenv.Must(t, same("the echo", testenv.Value(bufio.NewReader(idleConn).ReadString('\n'))(t), "echo\n"))
	}
	idleShell.insist("echo $((6 * 7))", "42")
	echo(t)
	idle := time.After(libraryIdleLimit + 5*time.Second)

	step("exec", func(t *testing.T, g *guest) {
		for _, c := range []struct {
			stdin string
			line  []string
			want  result
		}{
			{"", []string{"sh", "-c", "echo out; echo err >/dev/stderr"}, result{"out\n", "err\n", 0}},
			{"", []string{"printf", "%s|", "a b", "", `"$x"`, "é\n"}, result{`a b||"$x"|é` + "\n|", "", 0}},
			{"one\ntwo\n", []string{"wc", "-l"}, result{"2\n", "", 0}},
			{"", []string{"sh", "-c", "exit 42"}, result{"", "command terminated with exit code 42\n", 42}},
			{"", []string{"sh", "-c", "kill -9 $$"}, result{"", "command terminated with exit code 137\n", 137}},
			{"", []string{"sh", "-c", "sleep 9999 & echo left"}, result{"left\n", "", 0}},
		} {
			if got := g.kubectl(c.stdin, append([]string{"exec", "-i", "inside", "--"}, c.line...)...); got != c.want {
				t.Errorf("%q: %+v, want %+v", c.line, got, c.want)
			}
		}
		g.wantRefusal(`"nope": executable file not found`, "exec", "inside", "--", "nope")
		flood := g.begin("exec", "inside", "--", "yes")
		flood.expect("y\ny\n")
		flood.leave()
		g.awaitSh("pidof yes", "")
	})
	step("a terminal", func(t *testing.T, g *guest) {
		s := g.begin("exec", "inside", "-it", "--", "sh", "-c", "stty size; exec sh")
		s.expect("24 80")
		testenv.Must(t, pty.Setsize(s.terminal, &pty.Winsize{Rows: 50, Cols: 132}))
		s.insist("stty size", "50 132")
		s.insist(`sh -c 'echo $TERM; exec sleep 9999'`, "xterm")
		s.send("\x03")
		s.insist("echo status $?", "status 130")
		s.send("exit 7\n")
		testenv.Must(t, same("the exit code", s.exitCode(), 7))
	})
	step("cp", func(t *testing.T, g *guest) {
		from, to, content := t.TempDir(), filepath.Join(t.TempDir(), "back"), make([]byte, 3<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(content)
		testenv.Must(t, os.WriteFile(filepath.Join(from, "a file"), content, 0o600))
		g.output("cp", from, "inside:/tmp/copy")
		g.output("cp", "inside:/tmp/copy", to)
		if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(to, "a file")))(t), content) {
			t.Error("the file changed on its way")
		}
	})
	step("attach", func(_ *testing.T, g *guest) {
		for _, word := range []string{"first", "second"} {
			s := g.begin("attach", "-i", "inside")
			s.insist(word, "(?s)heard "+word+".*noted "+word+"|noted "+word+".*heard "+word)
			s.leave()
			g.awaitLog("heard " + word)
		}
	})
	step("port-forward", func(t *testing.T, g *guest) {
		address := g.forward(81)
		for range 3 {
			testenv.Must(t, same("the page", testenv.Value(lab.Get(g.ctx, "http://"+address))(t), "local\n"))
		}
		closed := g.begin("port-forward", "--address=127.0.0.1", "inside", ":83")
		if _, err := lab.Get(g.ctx, "http://"+closed.expect(`Forwarding from (\S+) `)); err == nil {
			t.Error("a closed port answers")
		}
		closed.expect("connection refused")
	})
	step("the official clients", func(_ *testing.T, g *guest) { g.wantClientsToWork() })
	step("statistics", func(t *testing.T, g *guest) {
		const proxy = "/api/v1/nodes/node-1/proxy"
		read := func() stats.PodStats {
			var summary stats.Summary
			testenv.Must(t, json.Unmarshal([]byte(g.output("get", "--raw", proxy+"/stats/summary")), &summary))
			n := slices.IndexFunc(summary.Pods, func(p stats.PodStats) bool { return p.PodRef.UID == string(g.pod.UID) })
			if n < 0 || *summary.Node.CPU.UsageCoreNanoSeconds == 0 || *summary.Node.Memory.WorkingSetBytes == 0 {
				t.Fatalf("the summary lacks the pod or the node: %+v", summary)
			}
			return summary.Pods[n]
		}
		before := read()
		g.sh("timeout 2 sh -c 'while :; do :; done'; true")
		after := read().Containers[0]
		if *after.CPU.UsageCoreNanoSeconds <= *before.CPU.UsageCoreNanoSeconds || *after.CPU.UsageNanoCores == 0 || *after.Memory.WorkingSetBytes < 32<<20 {
			t.Errorf("%+v, %+v", after.CPU, after.Memory)
		}
		page, labels := g.output("get", "--raw", proxy+"/metrics/resource"), `\{container="main",namespace="default",pod="inside"\}`
		for _, series := range []string{
			"node_cpu_usage_seconds_total", "node_memory_working_set_bytes",
			"container_cpu_usage_seconds_total" + labels, "container_memory_working_set_bytes" + labels, "container_start_time_seconds" + labels,
		} {
			if !regexp.MustCompile(`(?m)^` + series + ` [\d.e+]+ \d{13}$`).MatchString(page) {
				t.Errorf("there is no %s with its time in:\n%s", series, page)
			}
		}
	})

	<-idle
	idleShell.insist("echo $((6 * 9))", "54")
	echo(t)
	address := g.pod.Status.PodIP
	testenv.Eventually(t, func() error {
		return same("the running guest's clock is right", top.clockError(address, time.Second) < time.Second, true)
	})
	g.setClockBack()
	g.hibernate()
	idleShell.expect("the VM hibernated")
	top.wantRefusal("hibernated; wake it first", "exec", "inside", "--", "true")
	g.wake()
	top.wantRightTime(address, 5*time.Millisecond)
	g.await("ready", "")
	// The guest's kernel notes who has it reseed.
	g.sh("mount -t tracefs none /sys/kernel/tracing; cd /sys/kernel/tracing; echo crng_reseed >set_ftrace_filter; echo function >current_tracer")
	const reseeds = "grep -c random_ioctl /sys/kernel/tracing/trace; true"
	g.wantSh(reseeds, "0")
	if g.wantRightAfterAWake(); g.sh(reseeds) == "0" {
		t.Error("the wake did not reseed the random generator")
	}
}

// Not in parallel with others, since it kills the daemon.
func TestLogsAreWholeAndBounded(t *testing.T) {
	r := newRig(t)
	g := r.create("talker", "node-1", script(`
		echo "run $(ls /runs 2>/dev/null | wc -l)"; mkdir -p /runs; mktemp /runs/XXXXXX >/dev/null
		mkfifo /dev/shm/say 2>/dev/null; exec 3<>/dev/shm/say; nc -ll -p 82 -e sh -c 'cat >/dev/shm/say' & httpd -h /dev/shm
		while read -r line <&3; do eval "$line"; done`))
	g.await("ready", "")
	// The guest is told over its own network, which needs no daemon.
	do := func(line string) {
		conn := testenv.Value(new(net.Dialer).DialContext(r.ctx, "tcp", g.pod.Status.PodIP+":82"))(t)
		defer conn.Close()
		testenv.Value(io.WriteString(conn, line+"\n"))(t)
		testenv.Must(t, conn.(*net.TCPConn).CloseWrite())
		testenv.Value(io.ReadAll(conn))(t)
	}
	wantLogs := func(want string, flags ...string) {
		t.Helper()
		testenv.Must(t, same(fmt.Sprint("logs ", flags), g.logs(flags...), want))
	}
	r.wantRefusal(`previous terminated container "main" in pod "talker" not found`, "logs", "talker", "--previous")

	follower := r.begin("logs", "talker", "--follow")
	follower.expect("run 0\n")
	do(`printf 'caf\351 \033[1m\n' >&2`)
	follower.expect(`\[1m\n`)
	const early = "run 0\ncaf\xe9 \x1b[1m\n"
	stamp, _, _ := strings.Cut(g.logs("--timestamps", "--tail=1"), " ")
	written := testenv.Value(time.Parse(time.RFC3339Nano, stamp))(t)
	if time.Since(written).Abs() > testenv.Patience {
		t.Errorf("the line is stamped %s", written)
	}

	r.run("torpor-lab", "node", "kill", "node-1")
	do("sleep 3; echo unheard; touch /dev/shm/index.html")
	testenv.Eventually(t, func() error { _, err := lab.Get(r.ctx, "http://"+g.pod.Status.PodIP); return err })
	r.run("torpor-lab", "node", "start", "node-1")
	g.awaitLog("unheard")
	wantLogs(early + "unheard\n")
	wantLogs("unheard\n", "--since-time="+written.Add(2*time.Second).Format(time.RFC3339))
	wantLogs(early+"unheard\n", "--since=1h")
	wantLogs("", "--tail=0")
	wantLogs("run 0", "--limit-bytes=5")

	follower = r.begin("logs", "talker", "--follow", "--tail=1")
	follower.expect("^unheard\n")
	g.hibernate()
	wantLogs(early + "unheard\n")
	g.wake()
	g.await("ready", "")
	do("printf last; exit 1")
	if follower.expect("^last$"); follower.exitCode() != 0 {
		t.Error("following does not end well with its run")
	}
	g.awaitLog("run 1")
	wantLogs("run 1\n")
	wantLogs(early+"unheard\nlast", "--previous")

	g.until("restarted", func() bool { return g.isReady() && g.container().RestartCount == 1 })
	do("seq 400000")
	g.awaitLog("\n400000\n")
	lines := strings.Fields(g.logs())
	for n, line := range lines {
		if line != fmt.Sprint(400001-len(lines)+n) {
			t.Fatalf("of the %d lines that are kept, number %d is %q", len(lines), n, line)
		}
	}
	var kept int64
	for _, file := range testenv.Value(filepath.Glob(filepath.Join(g.files(), "logs", "*")))(t) {
		kept += testenv.Value(os.Stat(file))(t).Size()
	}
	if kept > 13<<20 || len(lines) < 100_000 {
		t.Errorf("%d lines take %d bytes", len(lines), kept)
	}
}
