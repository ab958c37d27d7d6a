package container

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/guest"
)

func TestUsersAndGroupsResolveAsInKubernetes(t *testing.T) {
	dir := t.TempDir()
	passwd, groups := filepath.Join(dir, "passwd"), filepath.Join(dir, "group")
	for path, content := range map[string]string{passwd: "root:x:0:0::/root:\napp:x:1000:1001::/home/app:\n", groups: "staff:x:50:app\nweb:x:33:\n"} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		user   string
		limits guest.Security
		want   string
	}{
		{"", guest.Security{}, "0 0 [0] /root"},
		{"app", guest.Security{}, "1000 1001 [50 1001] /home/app"},
		{"1000:2000", guest.Security{Groups: []uint32{7}}, "1000 2000 [7 50 2000] /home/app"},
		{"app:web", guest.Security{Groups: []uint32{7}, OnlyGroups: true}, "1000 33 [7 33] /home/app"},
		{"4242", guest.Security{}, "4242 0 [0] /"},
		{"nobody", guest.Security{}, "is not a user of the image"},
		{"app:nogroup", guest.Security{}, "is not a user of the image"},
		{"root", guest.Security{NonRoot: true}, "would run as root"},
	} {
		credential, home, err := lookupUser(c.user, c.limits, passwd, groups)
		if got := fmt.Sprint(credential.Uid, credential.Gid, credential.Groups, " ", home); err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q is %s, %v; want %s", c.user, got, err, c.want)
		}
	}
}
