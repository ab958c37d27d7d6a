package jail

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Hypervisors get their user and group IDs from this range. It is above those of containers and of SSSD, and systemd leaves it unused.
const firstUser, userCount = 2_030_000_000, 100_000_000

// IsUser reports whether a user ID is one for hypervisors.
func IsUser(id uint64) bool { return id >= firstUser && id < firstUser+userCount }

// CheckUsers says why hypervisors that need the devices cannot have users of their own, if they cannot.
// They then run as the daemon's user, still without capabilities, because a guest must be able to wake.
func CheckUsers(devices ...string) error {
	var has [2]unix.CapUserData
	const needed = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_CHOWN
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &has[0]); err != nil || has[0].Effective&needed != needed {
		return errors.New("the daemon lacks CAP_SETUID, CAP_SETGID or CAP_CHOWN")
	}
	if !isMapped("/proc/self/uid_map") || !isMapped("/proc/self/gid_map") {
		return fmt.Errorf("the daemon's user namespace lacks the IDs from %d to %d", firstUser, firstUser+userCount-1)
	}
	for _, path := range devices {
		if info, err := os.Stat(path); err == nil && info.Mode()&0o060 != 0o060 {
			return fmt.Errorf("only its owner may use %s", path)
		}
	}
	return nil
}

func isMapped(table string) bool {
	text, err := os.ReadFile(table)
	for line := range strings.Lines(string(text)) {
		var inside, outside, count uint64
		if _, err := fmt.Sscan(line, &inside, &outside, &count); err == nil && inside <= firstUser && inside+count >= firstUser+userCount {
			return true
		}
	}
	return errors.Is(err, os.ErrNotExist) // A kernel without user namespaces has no such table.
}

// users counts up from a random ID, so that the daemons of one host do not meet.
var users struct {
	sync.Mutex
	// earlier has the IDs that processes had at the first call. It is nil before that.
	earlier map[uint64]bool
	offset  uint32
}

// newUser returns a user that no process has. It is also in the groups of the devices.
func newUser(devices []string) (*syscall.Credential, error) {
	users.Lock()
	defer users.Unlock()
	if users.earlier == nil {
		all, err := procfs.AllProcs()
		if err != nil {
			return nil, fmt.Errorf("list the host's processes: %w", err)
		}
		users.earlier, users.offset = map[uint64]bool{}, rand.Uint32N(userCount)
		for _, proc := range all {
			status, _ := proc.NewStatus() // The process may have exited.
			users.earlier[status.UIDs[0]] = true
		}
	}
	user := &syscall.Credential{}
	for user.Uid == 0 || users.earlier[uint64(user.Uid)] {
		users.offset = (users.offset + 1) % userCount
		user.Uid, user.Gid = firstUser+users.offset, firstUser+users.offset
	}
	for _, path := range devices {
		var device unix.Stat_t
		if unix.Stat(path, &device) == nil && device.Mode&0o006 != 0o006 {
			user.Groups = append(user.Groups, device.Gid)
		}
	}
	return user, nil
}
