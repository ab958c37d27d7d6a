package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/node/keys"
	"github.com/torpor/torpor/snapshot"
)

// checkKeys reports whether the node has keys with which it can push.
func (d *doctor) checkKeys(ctx context.Context) bool {
	const check = "encryption"
	shared := d.SharedKeys()
	text, err := d.Keys(ctx)
	if err != nil {
		d.fail(check, err, "until that is done, hibernated VMs stay on this node")
		return false
	}
	var lost error
	if d.KeyFile == "" {
		_, lost = shared.Fetch(ctx)
	}
	restore := fmt.Sprintf("as an administrator, put the keys in %s back into the Secret %s/%s", shared.Copy, shared.Namespace, keys.SecretName)
	switch ids, _ := snapshot.KeyIDs(text); { // The keys have just been read.
	case errors.Is(lost, snapshot.ErrNoKey):
		d.warn(check, errors.New("the node cannot read the cluster's keys, and goes on with its copy"), restore)
	case keys.HasEarlier(text):
		d.warn(check, errors.New("the node has keys that the Secret has lost"), restore)
	case ids[0] == "":
		d.warn(check, errors.New("it is turned off, so whoever can read the registry can read guests' memory"), "put a key on the first line of the keys")
	case slices.Contains(ids, ""):
		d.warn(check, errors.New("the node also opens unencrypted snapshots, which anyone who can push may have written"),
			"once `torpor snapshot ls` shows none, remove the line unencrypted from the keys")
	default:
		d.pass(check, "new snapshots get the key %s", ids[0])
	}
	return true
}
