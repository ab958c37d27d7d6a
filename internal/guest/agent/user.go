package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/torpor/torpor/internal/guest"
)

// lookupUser resolves "user[:group]" in the image, and returns the credentials and the home directory.
// A numeric id need not be listed in the image.
func lookupUser(spec string, limits guest.Security) (*syscall.Credential, string, error) {
	name, group, _ := strings.Cut(spec, ":")
	name = cmp.Or(name, "0")
	account, err := user.Lookup(name)
	if _, numeric := parseID(name); numeric {
		account, err = user.LookupId(name)
		if err != nil {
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
	if uid == 0 && limits.NonRoot {
		return nil, "", errors.New("the pod has runAsNonRoot, and the command would run as root")
	}
	credential := &syscall.Credential{Uid: uid, Gid: gid, Groups: slices.Clone(limits.Groups)}
	if group == "" && !limits.OnlyGroups {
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
