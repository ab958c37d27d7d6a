package e2e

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
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// libraryIdleLimit is how long virtual-kubelet lets a session be idle by default.
const libraryIdleLimit = 30 * time.Second

func TestKubectlReachesIntoAGuest(t *testing.T) {
	t.Parallel()
	top := rig.New(t)
	g := top.Create("inside", "node-1", rig.Script(`
		echo local >/dev/shm/index.html; httpd -p 127.0.0.1:81 -h /dev/shm; nc -ll -p 82 -e cat &
		while read line; do echo "heard $line"; echo "noted $line" >&2; done`), top.WithContainer("stdin: true"))
	g.Await("ready", "")
	step := func(name string, do func(t *testing.T, g *rig.Guest)) {
		t.Run(name, func(t *testing.T) { do(t, rig.New(t).GuestOf(g.Pod)) })
	}

	setClockBack(g)
	idleShell := top.StartKubectl("exec", "inside", "-it", "--", "sh")
	idleConn := testenv.Value(new(net.Dialer).DialContext(top.Ctx, "tcp", g.PortForward(82)))(t)
	defer idleConn.Close()
	echo := func(t *testing.T) {
		testenv.Value(io.WriteString(idleConn, "echo\n"))(t)
		testenv.Must(t, rig.Same("the echo", testenv.Value(bufio.NewReader(idleConn).ReadString('\n'))(t), "echo\n"))
	}
	idleShell.SendUntil("echo $((6 * 7))", "42")
	echo(t)
	idle := time.After(libraryIdleLimit + 5*time.Second)

	step("exec", func(t *testing.T, g *rig.Guest) {
		for _, c := range []struct {
			stdin string
			line  []string
			want  rig.Result
		}{
			{"", []string{"sh", "-c", "echo out; echo err >/dev/stderr"}, rig.Result{Stdout: "out\n", Stderr: "err\n"}},
			{"", []string{"printf", "%s|", "a b", "", `"$x"`, "é\n"}, rig.Result{Stdout: `a b||"$x"|é` + "\n|"}},
			{"one\ntwo\n", []string{"wc", "-l"}, rig.Result{Stdout: "2\n"}},
			{"", []string{"sh", "-c", "exit 42"}, rig.Result{Stderr: "command terminated with exit code 42\n", Code: 42}},
			{"", []string{"sh", "-c", "kill -9 $$"}, rig.Result{Stderr: "command terminated with exit code 137\n", Code: 137}},
			{"", []string{"sh", "-c", "sleep 9999 & echo left"}, rig.Result{Stdout: "left\n"}},
		} {
			if got := g.Kubectl(c.stdin, append([]string{"exec", "-i", "inside", "--"}, c.line...)...); got != c.want {
				t.Errorf("%q: %+v, want %+v", c.line, got, c.want)
			}
		}
		g.WantRefusal(`"nope": executable file not found`, "exec", "inside", "--", "nope")
		flood := g.StartKubectl("exec", "inside", "--", "yes")
		flood.Expect("y\ny\n")
		flood.Close()
		g.AwaitSh("pidof yes", "")
	})
	step("a terminal", func(t *testing.T, g *rig.Guest) {
		s := g.StartKubectl("exec", "inside", "-it", "--", "sh", "-c", "stty size; exec sh")
		s.Expect("24 80")
		testenv.Must(t, pty.Setsize(s.Terminal, &pty.Winsize{Rows: 50, Cols: 132}))
		s.SendUntil("stty size", "50 132")
		s.SendUntil(`sh -c 'echo $TERM; exec sleep 9999'`, "xterm")
		s.Send("\x03")
		s.SendUntil("echo status $?", "status 130")
		s.Send("exit 7\n")
		testenv.Must(t, rig.Same("the exit code", s.ExitCode(), 7))
	})
	step("cp", func(t *testing.T, g *rig.Guest) {
		from := t.TempDir()
		to := filepath.Join(t.TempDir(), "back")
		content := make([]byte, 3<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(content)
		testenv.Must(t, os.WriteFile(filepath.Join(from, "a file"), content, 0o600))
		g.MustKubectl("cp", from, "inside:/tmp/copy")
		g.MustKubectl("cp", "inside:/tmp/copy", to)
		if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(to, "a file")))(t), content) {
			t.Error("the file changed on its way")
		}
	})
	step("attach", func(_ *testing.T, g *rig.Guest) {
		for _, word := range []string{"first", "second"} {
			s := g.StartKubectl("attach", "-i", "inside")
			s.SendUntil(word, "(?s)heard "+word+".*noted "+word+"|noted "+word+".*heard "+word)
			s.Close()
			g.AwaitLog("heard " + word)
		}
	})
	step("port-forward", func(t *testing.T, g *rig.Guest) {
		address := g.PortForward(81)
		for range 3 {
			testenv.Must(t, rig.Same("the page", testenv.Value(lab.Get(g.Ctx, "http://"+address))(t), "local\n"))
		}
		closed := g.StartKubectl("port-forward", "--address=127.0.0.1", "inside", ":83")
		if _, err := lab.Get(g.Ctx, "http://"+closed.Expect(`Forwarding from (\S+) `)); err == nil {
			t.Error("a closed port answers")
		}
		closed.Expect("connection refused")
	})
	step("the official clients", func(_ *testing.T, g *rig.Guest) { wantClientsToWork(g) })
	step("statistics", func(t *testing.T, g *rig.Guest) {
		const proxy = "/api/v1/nodes/node-1/proxy"
		read := func() stats.PodStats {
			var summary stats.Summary
			testenv.Must(t, json.Unmarshal([]byte(g.MustKubectl("get", "--raw", proxy+"/stats/summary")), &summary))
			n := slices.IndexFunc(summary.Pods, func(p stats.PodStats) bool { return p.PodRef.UID == string(g.Pod.UID) })
			if n < 0 || *summary.Node.CPU.UsageCoreNanoSeconds == 0 || *summary.Node.Memory.WorkingSetBytes == 0 {
				t.Fatalf("the summary lacks the pod or the node: %+v", summary)
			}
			return summary.Pods[n]
		}
		before := read()
		g.Sh("timeout 2 sh -c 'while :; do :; done'; true")
		after := read()
		if *after.CPU.UsageCoreNanoSeconds <= *before.CPU.UsageCoreNanoSeconds || *after.CPU.UsageNanoCores == 0 || *after.Memory.WorkingSetBytes < 32<<20 {
			t.Errorf("%+v, %+v", after.CPU, after.Memory)
		}
		// The container's own figures leave out the guest's kernel and the hypervisor.
		c := after.Containers[0]
		if *c.CPU.UsageCoreNanoSeconds <= *before.Containers[0].CPU.UsageCoreNanoSeconds || *c.CPU.UsageNanoCores == 0 || *c.Memory.WorkingSetBytes >= *after.Memory.WorkingSetBytes {
			t.Errorf("%+v, %+v", c.CPU, c.Memory)
		}
		page := g.MustKubectl("get", "--raw", proxy+"/metrics/resource")
		labels := `\{container="main",namespace="default",pod="inside"\}`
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
	idleShell.SendUntil("echo $((6 * 9))", "54")
	echo(t)
	address := g.Pod.Status.PodIP
	testenv.Eventually(t, func() error {
		return rig.Same("the running guest's clock is right", clockError(top, address, time.Second) < time.Second, true)
	})
	setClockBack(g)
	g.Hibernate()
	idleShell.Expect("the VM hibernated")
	top.WantRefusal("hibernated; wake it first", "exec", "inside", "--", "true")
	g.Wake()
	wantRightTime(top, address, 5*time.Millisecond)
	g.Await("ready", "")
	// The guest's kernel traces who makes it reseed its random generator.
	g.Sh("mount -t tracefs none /sys/kernel/tracing; cd /sys/kernel/tracing; echo crng_reseed >set_ftrace_filter; echo function >current_tracer")
	const reseeds = "grep -c random_ioctl /sys/kernel/tracing/trace; true"
	g.WantSh(reseeds, "0")
	wantRightAfterAWake(g)
	if g.Sh(reseeds) == "0" {
		t.Error("the wake did not reseed the random generator")
	}
}

// This test kills the daemon, so it cannot run in parallel.
func TestLogsAreWholeAndBounded(t *testing.T) {
	r := rig.New(t)
	g := r.Create("talker", "node-1", rig.Script(`
		echo "run $(ls /runs 2>/dev/null | wc -l)"; mkdir -p /runs; mktemp /runs/XXXXXX >/dev/null
		mkfifo /dev/shm/say 2>/dev/null; exec 3<>/dev/shm/say; nc -ll -p 82 -e sh -c 'cat >/dev/shm/say' & httpd -h /dev/shm
		while read -r line <&3; do eval "$line"; done`))
	g.Await("ready", "")
	// do sends the guest a command over its own network, which works without the daemon.
	do := func(line string) {
		conn := testenv.Value(new(net.Dialer).DialContext(r.Ctx, "tcp", g.Pod.Status.PodIP+":82"))(t)
		defer conn.Close()
		testenv.Value(io.WriteString(conn, line+"\n"))(t)
		testenv.Must(t, conn.(*net.TCPConn).CloseWrite())
		testenv.Value(io.ReadAll(conn))(t)
	}
	wantLogs := func(want string, flags ...string) {
		t.Helper()
		testenv.Must(t, rig.Same(fmt.Sprint("logs ", flags), g.Logs(flags...), want))
	}
	r.WantRefusal(`previous terminated container "main" in pod "talker" not found`, "logs", "talker", "--previous")

	follower := r.StartKubectl("logs", "talker", "--follow")
	follower.Expect("run 0\n")
	do(`printf 'caf\351 \033[1m\n' >&2`)
	follower.Expect(`\[1m\n`)
	const early = "run 0\ncaf\xe9 \x1b[1m\n"
	stamp, _, _ := strings.Cut(g.Logs("--timestamps", "--tail=1"), " ")
	written := testenv.Value(time.Parse(time.RFC3339Nano, stamp))(t)
	if time.Since(written).Abs() > testenv.Patience {
		t.Errorf("the line is stamped %s", written)
	}

	r.Run("torpor-lab", "node", "kill", "node-1")
	do("sleep 3; echo unheard; touch /dev/shm/index.html")
	testenv.Eventually(t, func() error {
		_, err := lab.Get(r.Ctx, "http://"+g.Pod.Status.PodIP)
		return err
	})
	r.Run("torpor-lab", "node", "start", "node-1")
	g.AwaitLog("unheard")
	wantLogs(early + "unheard\n")
	wantLogs("unheard\n", "--since-time="+written.Add(2*time.Second).Format(time.RFC3339))
	wantLogs(early+"unheard\n", "--since=1h")
	wantLogs("", "--tail=0")
	wantLogs("run 0", "--limit-bytes=5")

	follower = r.StartKubectl("logs", "talker", "--follow", "--tail=1")
	follower.Expect("^unheard\n")
	g.Hibernate()
	wantLogs(early + "unheard\n")
	g.Wake()
	g.Await("ready", "")
	do("printf last; exit 1")
	follower.Expect("^last$")
	if follower.ExitCode() != 0 {
		t.Error("following does not end well with its run")
	}
	g.AwaitLog("run 1")
	wantLogs("run 1\n")
	wantLogs(early+"unheard\nlast", "--previous")

	g.Until("restarted", func() bool { return g.IsReady() && g.Container().RestartCount == 1 })
	do("seq 400000")
	g.AwaitLog("\n400000\n")
	lines := strings.Fields(g.Logs())
	for n, line := range lines {
		if line != fmt.Sprint(400001-len(lines)+n) {
			t.Fatalf("of the %d lines that are kept, number %d is %q", len(lines), n, line)
		}
	}
	var kept int64
	for _, file := range testenv.Value(filepath.Glob(filepath.Join(g.VMDir(), "logs", "*")))(t) {
		kept += testenv.Value(os.Stat(file))(t).Size()
	}
	if kept > 13<<20 || len(lines) < 100_000 {
		t.Errorf("%d lines take %d bytes", len(lines), kept)
	}
}
