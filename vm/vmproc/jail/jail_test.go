package jail

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/test/testenv"
)

// inmate is the first argument of the copy of this program that plays a hypervisor.
const inmate = "inmate"

func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != inmate {
		os.Exit(testenv.Main(m.Run))
	}
	for _, attempt := range os.Args[2:] {
		verb, object, _ := strings.Cut(attempt, " ")
		fmt.Printf("%s: %t\n", attempt, try(verb, object) == nil)
	}
	fmt.Println("user", os.Geteuid())
}

func try(verb, object string) (err error) {
	switch verb {
	case "read":
		_, err = os.ReadFile(object)
	case "write":
		err = os.WriteFile(object, []byte("changed"), 0o600)
	case "chmod":
		err = os.Chmod(object, 0o666)
	case "remove":
		err = os.Remove(object)
	case "symlink":
		err = os.Symlink("/", object)
	case "signal":
		pid, _ := strconv.Atoi(object)
		err = syscall.Kill(pid, 0)
	case "tcp", "unix":
		_, err = net.Dial(verb, object) //nolint:noctx // It fails or succeeds at once.
	case "capability":
		var has [2]unix.CapUserData
		if err = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &has[0]); has == [2]unix.CapUserData{} {
			err = errors.New("none")
		}
	case "map":
		// This is how QEMU opens a memory file. It then tries to change the file through that descriptor.
		var fd int
		if fd, err = unix.Open(object, unix.O_RDWR, 0); err == nil {
			_, _ = unix.Write(fd, []byte("changed"))
			_ = unix.Ftruncate(fd, 0)
			_, err = unix.Mmap(fd, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
		}
	}
	return err
}

// run checks which attempts succeed in the jail, and returns the user that it has.
func run(t *testing.T, j *Jail, attempts map[string]bool) (user int) {
	t.Helper()
	defer j.Close()
	args := []string{inmate}
	for attempt := range attempts {
		args = append(args, attempt)
	}
	cmd := testenv.Value(j.Command(testenv.Value(os.Executable())(t), args...))(t)
	output := testenv.Value(os.Create(filepath.Join(t.TempDir(), "output")))(t)
	defer output.Close()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = output, output, output
	<-testenv.Value(process.Start(t.TempDir(), cmd, j.Restrict))(t).Done()
	said := testenv.Value(os.ReadFile(output.Name()))(t)
	for attempt, succeeds := range attempts {
		if !bytes.Contains(said, fmt.Appendf(nil, "%s: %t\n", attempt, succeeds)) {
			t.Errorf("%q should succeed: %t", attempt, succeeds)
		}
	}
	if _, err := fmt.Sscanf(string(said[max(0, bytes.LastIndex(said, []byte("user "))):]), "user %d", &user); err != nil {
		t.Fatalf("it said:\n%s", said)
	}
	return user
}

func TestAHypervisorCanUseOnlyItsOwnFiles(t *testing.T) {
	testenv.Isolated(t)
	if err := CheckLandlock(); err != nil {
		testenv.Require(t, fmt.Errorf("missing: %w", err))
	}
	for _, ownUser := range []bool{true, false} {
		t.Run(fmt.Sprint("a user of its own: ", ownUser), func(t *testing.T) {
			if err := CheckUsers(); ownUser && err != nil {
				testenv.Without(t, testenv.Root, fmt.Sprint("missing: ", err))
			}
			state := t.TempDir()
			file := func(dir, name string) string {
				path := filepath.Join(dir, name)
				testenv.Must(t, os.WriteFile(path, []byte("as it was"), 0o600))
				return path
			}
			// The directory has a file that its owner has carelessly left open to everyone, and a socket.
			careless := testenv.Value(os.MkdirTemp("/dev/shm", "torpor-"))(t) //nolint:usetesting // Every user must reach it.
			defer os.RemoveAll(careless)
			socket := testenv.Value(unixsock.Listen(careless + "/socket"))(t)
			defer socket.Close()
			testenv.Must(t, errors.Join(os.Chmod(careless, 0o777), os.Chmod(file(careless, "kubeconfig"), 0o666), os.Chmod(careless+"/socket", 0o666)))
			port := testenv.Value(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
			defer port.Close()
			neighbour := New()
			neighbour.Own(file(state, "neighbour"))
			neighbours := run(t, neighbour, nil)

			j := New()
			if !ownUser {
				j.credential = nil
			}
			work := filepath.Join(state, "work")
			testenv.Must(t, os.Mkdir(work, 0o700))
			j.WorkIn(work)
			disk, kernel, memory := j.Own(file(state, "disk")), j.Share(file(state, "kernel")), j.SharePrivately(file(state, "memory"))
			attempts := map[string]bool{
				"write " + disk: true, "read " + kernel: true, "map " + memory: true, "write made": true,
				"write " + kernel: false, "write " + memory: false, "symlink link": false,
				"read " + file(state, "keys"): false, "read ../keys": false, "read " + state + "/neighbour": false,
				"read " + careless + "/kubeconfig": false, "write " + careless + "/new": false, "read /etc/passwd": false, "write /dev/net/tun": false,
				fmt.Sprintf("read /proc/%d/environ", os.Getpid()): false, fmt.Sprintf("read /proc/%d/root%s/keys", os.Getpid(), state): false,
				"tcp " + port.Addr().String(): false, "unix " + careless + "/socket": false, "capability any": false,
			}
			if ownUser {
				attempts["chmod "+kernel], attempts["chmod "+disk], attempts[fmt.Sprint("signal ", os.Getpid())] = false, false, false
				attempts["remove "+filepath.Base(file(work, "the-daemons"))] = false
			}
			if user := run(t, j, attempts); ownUser && (!IsUser(uint64(user)) || user == neighbours) {
				t.Errorf("it has the user %d, and its neighbour %d", user, neighbours)
			}
			if content := testenv.Value(os.ReadFile(state + "/memory"))(t); string(content) != "as it was" {
				t.Errorf("the shared memory is now %q", content)
			}
			// The daemon itself is as free as before.
			testenv.Value(os.ReadFile(state + "/keys"))(t)
		})
	}
}
