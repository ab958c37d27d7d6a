package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// settleTime is how long the command must live to count as running, so one
	// that fails at once never shows as Ready.
	settleTime = time.Second
	// cannotStart is the exit code that container runtimes report for this.
	cannotStart = 128
	// A run this long resets the delay between restarts, as on a kubelet.
	healthyRun  = 10 * time.Minute
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

var restartDelay = backoff.Policy{First: 10 * time.Second, Max: 5 * time.Minute}

// supervise runs the command under its restart policy.
func (a *agent) supervise(w guest.Workload) {
	for failures := 0; ; failures++ {
		began := time.Now()
		code, problem := cannotStart, ""
		if pid, err := start(w); err != nil {
			slog.Error("cannot start the command", "error", err)
			problem = summary(err)
		} else {
			code = a.await(pid)
		}
		// As in a container, the rest ends with the command. This is process 1
		// of the guest, so the signal reaches nothing else.
		_ = unix.Kill(-1, unix.SIGKILL)
		unix.Sync()

		next := guest.Exited
		if w.Restart.Restarts(code) {
			next = guest.BackingOff
		}
		a.update(func(s *guest.Status) { s.Command, s.ExitCode, s.Problem = next, uint8(code), problem })
		if next == guest.Exited {
			return
		}
		if time.Since(began) > healthyRun {
			failures = 0
		}
		time.Sleep(restartDelay.Delay(failures))
		a.update(func(s *guest.Status) { s.Command, s.Problem, s.Restarts = guest.Starting, "", s.Restarts+1 })
	}
}

// await reaps every orphan until pid exits, and returns its exit code.
func (a *agent) await(pid int) int {
	exit := make(chan int)
	go func() {
		for {
			var status unix.WaitStatus
			if got, _ := unix.Wait4(-1, &status, 0, nil); got != pid {
				continue
			}
			if status.Signaled() {
				exit <- 128 + int(status.Signal())
			} else {
				exit <- status.ExitStatus()
			}
			return
		}
	}()
	select {
	case code := <-exit:
		return code
	case <-time.After(settleTime):
		a.update(func(s *guest.Status) { s.Command = guest.Running })
		return <-exit
	}
}

func start(w guest.Workload) (int, error) {
	if len(w.Args) == 0 {
		return 0, errors.New("neither the image nor the pod gives a command")
	}
	credential, home, err := lookupUser(w.User)
	if err != nil {
		return 0, err
	}
	dir := cmp.Or(w.Dir, "/")
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chdir(dir)); err != nil {
		return 0, fmt.Errorf("working directory: %w", err)
	}
	// Later entries win.
	env := (&exec.Cmd{Env: slices.Concat([]string{"PATH=" + defaultPath, "HOME=" + home, "HOSTNAME=" + w.Hostname}, w.Env)}).Environ()
	for _, entry := range env {
		if path, ok := strings.CutPrefix(entry, "PATH="); ok {
			_ = os.Setenv("PATH", path) // LookPath reports what is wrong with it.
		}
	}
	program, err := exec.LookPath(w.Args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return 0, err
	}
	null, err := os.Open(os.DevNull)
	if err != nil {
		return 0, err
	}
	defer null.Close()
	// Opened anew, so that /dev/stdout leads to the node that any user may write.
	console, err := os.OpenFile("/dev/console", os.O_WRONLY|unix.O_NOCTTY, 0)
	if err != nil {
		return 0, err
	}
	defer console.Close()
	pid, err := syscall.ForkExec(program, w.Args, &syscall.ProcAttr{
		Env:   env,
		Files: []uintptr{null.Fd(), console.Fd(), console.Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true, Credential: credential},
	})
	if err != nil {
		return 0, fmt.Errorf("run %s: %w", program, err)
	}
	return pid, nil
}

// lookupUser resolves "user[:group]" in the image. A number need not be listed there.
func lookupUser(spec string) (*syscall.Credential, string, error) {
	name, group, _ := strings.Cut(spec, ":")
	name = cmp.Or(name, "0")
	account, err := user.Lookup(name)
	if _, numeric := parseID(name); numeric {
		if account, err = user.LookupId(name); err != nil {
			account, err = &user.User{Uid: name, Gid: "0", HomeDir: "/"}, nil
		}
	}
	if err != nil {
		return nil, "", fmt.Errorf("user %q is not in the image: %w", name, err)
	}
	if _, numeric := parseID(group); group != "" && !numeric {
		found, err := user.LookupGroup(group)
		if err != nil {
			return nil, "", fmt.Errorf("group %q is not in the image: %w", group, err)
		}
		group = found.Gid
	}
	uid, uidOK := parseID(account.Uid)
	gid, gidOK := parseID(cmp.Or(group, account.Gid))
	if !uidOK || !gidOK {
		return nil, "", fmt.Errorf("the image gives %q an id that is out of range", spec)
	}
	credential := &syscall.Credential{Uid: uid, Gid: gid}
	if group == "" {
		others, _ := account.GroupIds() // An image need not have /etc/group.
		for _, other := range others {
			if id, ok := parseID(other); ok {
				credential.Groups = append(credential.Groups, id)
			}
		}
	}
	return credential, account.HomeDir, nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil
}
