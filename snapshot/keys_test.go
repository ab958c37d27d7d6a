package snapshot

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/test/testenv"
)

func TestAKeyHidesEverythingAndKeepsReuse(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 2*mib)
	shown := func() (parts int) {
		seen := r.watch(nil)
		r.hibernate(g)
		for _, secret := range [][]byte{g.page(9)[:32], []byte("of the machine"), []byte("memory")} {
			if bytes.Contains(seen.received.Bytes(), secret) {
				parts++
			}
		}
		return parts
	}
	if parts := shown(); parts != 3 {
		t.Fatalf("without a key, only %d secrets are found", parts)
	}
	plain := testenv.Value(r.Lookup(t.Context(), "desk", ""))(t)
	r.useKeys(key(1))
	if parts := shown(); parts != 0 {
		t.Fatalf("with a key, %d secrets are found", parts)
	}
	for _, layer := range plain.layers {
		testenv.Must(t, os.Remove(r.server.Blob(layer.Digest.String())))
	}

	g.dir = r.wantStored("desk", g)
	g.scramble(g.page(9))
	if stored, done := r.hibernate(g); done.Moved > pageSize+overhead || stored.Key == "" {
		t.Errorf("%d bytes were sent under the key %q", done.Moved, stored.Key)
	}
	r.wantStored("desk", g)
}

func TestKeysRotate(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	refused := func(says string) {
		t.Helper()
		err := r.pull("desk", t.TempDir())
		testenv.Refused(t, err, says)
		if !errors.Is(err, ErrUnreadable) || strings.Contains(err.Error(), key(1)) {
			t.Error(err)
		}
	}
	r.hibernate(g)
	r.useKeys(key(1))
	refused(`add the line "unencrypted"`)
	r.useKeys(key(1), keyring.Unencrypted)
	g.dir = r.wantStored("desk", g)
	old, _ := r.hibernate(g)

	r.keys = nil
	refused(old.Key)
	r.useKeys(key(2))
	refused(old.Key)
	r.useKeys(key(2), key(1))
	g.dir = r.wantStored("desk", g)

	// A node that has the VM can replace its snapshot without the old key.
	r.useKeys(key(2))
	r.hibernate(g)
	r.wantStored("desk", g)
	r.useKeys(keyring.Unencrypted, key(2))
	r.hibernate(g)
	r.keys = nil
	r.wantStored("desk", g)
}

func TestAKeyFileThatCannotBeReadSendsNothing(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	r.useKeys(key(1))
	r.hibernate(g)
	r.useKeys()
	seen := r.watch(nil)
	_, _, err := r.try(g.save("me"))
	testenv.Refused(t, err, "it has no key")
	if err := r.pull("desk", t.TempDir()); seen.bytes() > 0 || err == nil || errors.Is(err, ErrUnreadable) {
		t.Error(err, seen.bytes())
	}
}

func TestWithoutAKeyYetNothingIsPushedAndEarlierSnapshotsOpen(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	r.hibernate(g)
	r.keys = func(context.Context) (string, error) { return "", ErrNoKey }
	r.wantStored("desk", g)
	seen := r.watch(nil)
	if _, _, err := r.try(g.save("me")); !errors.Is(err, ErrNoKey) || seen.bytes() > 0 {
		t.Error(err, seen.bytes())
	}
}
