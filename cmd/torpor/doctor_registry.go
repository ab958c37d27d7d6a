package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/snapshot"
)

const doctorRepository = "torpor-doctor"

// checkRegistry moves a small snapshot as the node would, under a tag of its own.
func (d *doctor) checkRegistry(ctx context.Context) {
	if d.remote == nil {
		d.doubt("registry", errors.New("none is set, so a hibernated VM has only its copy on this node"), "set OCI_REGISTRY; cocoon-operator needs one")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	remote, content := d.remote.At("check-"+strings.ToLower(rand.Text())), []byte(rand.Text())
	sent, fetched := filepath.Join(d.scratch, "sent"), filepath.Join(d.scratch, "fetched")
	err := errors.Join(os.Mkdir(sent, 0o700), os.WriteFile(filepath.Join(sent, "disk"), content, 0o600))
	if err == nil {
		_, err = snapshot.Commit(sent, doctorRepository, []byte("{}"), []string{"disk"})
	}
	var stored snapshot.Stored
	if err == nil {
		stored, err = remote.Push(ctx, doctorRepository, sent, snapshot.Lineage{})
	}
	if err != nil {
		d.fail("registry push", err, "check OCI_REGISTRY; log in as root with `docker login` or `crane auth login`; name a private authority in TORPOR_REGISTRY_CA, or a host without TLS in TORPOR_INSECURE_REGISTRIES")
		return
	}
	d.pass("registry push", "%s", remote.Reference(doctorRepository))

	err = remote.Pull(ctx, doctorRepository, stored, fetched)
	if got, _ := os.ReadFile(filepath.Join(fetched, "disk")); err != nil || !bytes.Equal(got, content) {
		d.fail("registry pull", errors.Join(errors.New("what was pushed does not come back"), err), "let the node's credentials pull, and let this host reach the storage that the registry redirects to")
	} else {
		d.pass("registry pull", "what was pushed comes back")
	}

	byTag, err := remote.DeletesByTag(ctx, doctorRepository)
	removeErr := remote.Remove(ctx, doctorRepository)
	switch err = errors.Join(err, removeErr); {
	case removeErr != nil:
		d.fail("registry delete", err, "let the node's credentials delete, and turn off immutable tags")
	case err != nil || !byTag:
		d.doubt("registry delete", errors.Join(errors.New("it does not delete by tag, which cocoon-operator needs"), err),
			"let the node's credentials delete; for Distribution, use version 3 with storage.delete.enabled")
	default:
		d.pass("registry delete", "it deletes by tag")
	}
	if d.registry.KeyFile == "" {
		d.doubt("encryption", errors.New("whoever can read the registry can read guests' memory"),
			fmt.Sprintf("run `umask 077; openssl rand -hex 32 >%s/keys`, copy that to every node, and name it in TORPOR_SNAPSHOT_KEY_FILE", filepath.Dir(defaultEnvFile)))
	}
}
