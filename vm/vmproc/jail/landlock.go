package jail

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	programAccess = unix.LANDLOCK_ACCESS_FS_READ_FILE | unix.LANDLOCK_ACCESS_FS_EXECUTE
	treeAccess    = programAccess | unix.LANDLOCK_ACCESS_FS_READ_DIR
	readWrite     = unix.LANDLOCK_ACCESS_FS_READ_FILE | unix.LANDLOCK_ACCESS_FS_WRITE_FILE | unix.LANDLOCK_ACCESS_FS_TRUNCATE
	workDirAccess = readWrite | unix.LANDLOCK_ACCESS_FS_READ_DIR | unix.LANDLOCK_ACCESS_FS_MAKE_REG | unix.LANDLOCK_ACCESS_FS_MAKE_SOCK | unix.LANDLOCK_ACCESS_FS_REMOVE_FILE
)

// system lists what every hypervisor may use, where the host has it.
var system = map[string]uint64{
	"/usr": treeAccess, "/bin": treeAccess, "/lib": treeAccess, "/lib64": treeAccess, "/nix/store": treeAccess, "/proc": treeAccess, "/sys": treeAccess,
	"/etc/ld.so.cache": unix.LANDLOCK_ACCESS_FS_READ_FILE, "/dev/urandom": unix.LANDLOCK_ACCESS_FS_READ_FILE, "/dev/null": readWrite,
}

// grant allows access to a file, or to everything below a directory.
type grant struct {
	file   *os.File
	access uint64
}

// landlockVersion returns 0 if the kernel has no Landlock.
func landlockVersion() int {
	version, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	if errno != 0 {
		return 0
	}
	return int(version)
}

// CheckLandlock says why hypervisors can read the host's files that everyone may read, if they can.
func CheckLandlock() error {
	if landlockVersion() == 0 {
		return errors.New("the kernel has no Landlock, which needs Linux 5.13 and landlock among its security modules")
	}
	return nil
}

// restrictFiles limits the calling thread to the system's files and the grants, as far as the kernel can.
// The library go-landlock is of no use here, because it restricts all threads.
func restrictFiles(grants []grant) error {
	version := landlockVersion()
	if version == 0 {
		return nil
	}
	ruleset := unix.LandlockRulesetAttr{Handled_access_fs: unix.LANDLOCK_ACCESS_FS_REFER - 1}
	if version >= 3 {
		ruleset.Handled_access_fs |= unix.LANDLOCK_ACCESS_FS_REFER | unix.LANDLOCK_ACCESS_FS_TRUNCATE
	}
	if version >= 6 {
		ruleset.Scoped = unix.LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | unix.LANDLOCK_SCOPE_SIGNAL
	}
	fd, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&ruleset)), unsafe.Sizeof(ruleset), 0)
	if errno != 0 {
		return fmt.Errorf("create a Landlock ruleset: %w", errno)
	}
	defer unix.Close(int(fd))

	for path, access := range system {
		if file, err := os.OpenFile(path, unix.O_PATH, 0); err == nil {
			defer file.Close()
			grants = append(grants, grant{file, access})
		}
	}
	for _, g := range grants {
		rule := unix.LandlockPathBeneathAttr{Allowed_access: g.access & ruleset.Handled_access_fs, Parent_fd: int32(g.file.Fd())}
		if _, _, errno := unix.Syscall6(unix.SYS_LANDLOCK_ADD_RULE, fd, unix.LANDLOCK_RULE_PATH_BENEATH, uintptr(unsafe.Pointer(&rule)), 0, 0, 0); errno != 0 {
			return fmt.Errorf("allow %s in Landlock: %w", g.file.Name(), errno)
		}
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, fd, 0, 0); errno != 0 {
		return fmt.Errorf("apply a Landlock ruleset: %w", errno)
	}
	return nil
}
