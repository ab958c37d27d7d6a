package guest

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// inheriting runs programs on the host as an agent of version 2 would, with the command's environment.
func inheriting(_ net.Conn, s *Stream, call Call) {
	cmd := exec.CommandContext(s.Context(), call.Exec.Args[0], call.Exec.Args[1:]...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=/home/user", "WHO=parent", "SECRET=hidden"}
	output, _ := cmd.Output()
	_ = SendValue(s, Answer{})
	if len(output) > 0 {
		_ = s.Send(Data, output)
	}
	_ = SendValue(s, Answer{ExitCode: uint8(cmd.ProcessState.ExitCode())})
}

func TestAnOlderAgentsProgramGetsOnlyTheGivenEnvironment(t *testing.T) {
	own := Workload{Hostname: "child", Env: []string{"WHO=image", "WHO=a child", "ODD=$HOME 'a'=\"b\""}}
	linked(t, inheriting, func(t *testing.T, link *Link) {
		call, err := link.WithEnvironment(t.Context(), Exec{Args: []string{"env"}, TTY: true}, own)
		if err != nil {
			t.Fatal(err)
		}
		var said strings.Builder
		code, err := link.Join(t.Context(), Call{Exec: &call}, Session{Stdout: &said})
		got := slices.Sorted(strings.SplitSeq(strings.TrimSpace(said.String()), "\n"))
		want := []string{"HOME=/home/user", "HOSTNAME=child", "ODD=$HOME 'a'=\"b\"", "PATH=" + defaultPath, "TERM=xterm", "WHO=a child"}
		if err != nil || code != 0 || !slices.Equal(got, want) {
			t.Errorf("it ends with %d (%v), and has %q", code, err, got)
		}

		if _, err := link.WithEnvironment(t.Context(), Exec{Args: []string{"./a=b"}}, own); err == nil {
			t.Error("a program that env would take for a variable is accepted")
		}
	})
}

func TestAnImageWithoutEnvIsNamedAsTheCause(t *testing.T) {
	linked(t, func(_ net.Conn, s *Stream, call Call) {
		_ = SendValue(s, Answer{Problem: (&exec.Error{Name: call.Exec.Args[0], Err: exec.ErrNotFound}).Error()})
	}, func(t *testing.T, link *Link) {
		if _, err := link.WithEnvironment(t.Context(), Exec{Args: []string{"true"}}, Workload{}); !errors.Is(err, ErrNoEnvProgram) {
			t.Errorf("the error is %v", err)
		}
	})
}
