package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/node/keys"
	"github.com/torpor/torpor/internal/node/snapshots"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// store is a state directory with one hibernated VM, desk, and a registry.
type store struct {
	*testing.T
	dir    string
	server *testenv.Registry
}

func newStore(t *testing.T) *store {
	s := &store{t, t.TempDir(), testenv.NewRegistry(t)}
	testenv.Must(t, os.CopyFS(filepath.Join(s.dir, "vms"), os.DirFS("../../internal/machine/testdata/v2-containers")))
	// The help of each setting ends with its variable, in brackets.
	for _, match := range regexp.MustCompile(`\[([A-Z_]+)\]`).FindAllStringSubmatch(snapshotCommand().PersistentFlags().FlagUsages(), -1) {
		t.Setenv(match[1], "")
	}
	t.Setenv("KUBECONFIG", os.DevNull)
	t.Setenv("TORPOR_ENV_FILE", os.DevNull)
	t.Setenv("TORPOR_STATE_DIR", s.dir)
	t.Setenv("OCI_REGISTRY", s.server.Address+"/vms")
	return s
}

func (s *store) path(name string) string { return filepath.Join(s.dir, "vms/sleeper", name) }

// push does what the node would.
func (s *store) push() {
	var options snapshot.Options
	if path := os.Getenv("TORPOR_SNAPSHOT_KEY_FILE"); path != "" {
		options.Keys = func(context.Context) (string, error) { return keys.ReadFile(path) }
	}
	remote := testenv.Value(snapshot.OpenRemote(s.server.Address+"/vms", options))(s)
	saved := testenv.Value(snapshot.Open(s.path("data")))(s)
	stored := testenv.Value(remote.Push(s.Context(), "desk", s.path("data"), snapshot.Lineage{Writer: saved.Writer}))(s)
	s.editRecord("snapshot", fmt.Sprintf(`{"id": %q, "reference": %q, "digest": %q}`, stored.ID, remote.Reference("desk"), stored.Digest))
}

func (s *store) editRecord(key, value string) {
	var record map[string]json.RawMessage
	testenv.Must(s, json.Unmarshal(testenv.Value(os.ReadFile(s.path("record.json")))(s), &record))
	record[key] = []byte(value)
	testenv.Must(s, os.WriteFile(s.path("record.json"), testenv.Value(json.Marshal(record))(s), 0o600))
}

func (s *store) run(line string) (results, aside string, err error) {
	var out, errs bytes.Buffer
	cmd := snapshotCommand()
	cmd.SilenceUsage, cmd.SilenceErrors = true, true
	cmd.SetOut(&out)
	cmd.SetErr(&errs)
	cmd.SetArgs(strings.Fields(line))
	err = cmd.ExecuteContext(s.Context())
	return out.String(), errs.String(), err
}

// want runs a command, and looks for each text in what it says, whatever the spacing.
func (s *store) want(line string, succeeds bool, texts ...string) {
	s.Helper()
	results, aside, err := s.run(line)
	said := strings.Join(strings.Fields(fmt.Sprint(results, " ", aside, " ", err)), " ")
	for _, text := range texts {
		if (err == nil) != succeeds || !strings.Contains(said, text) {
			s.Fatalf("%s: want %q, and success %t, in: %s", line, text, succeeds, said)
		}
	}
}

func TestListAndInspect(t *testing.T) {
	s := newStore(t)
	s.want("ls", true, "NAME POD SAVED ON THE NODE IN THE REGISTRY KEY NODE desk team/desk", "(only) - -")
	s.push()
	s.want("ls", true, "(spare)", "(stored) none")
	s.want("inspect desk", true, "Namespace: team", "File: memory", "Digest: sha256:", "format 3, 2 layers")
	s.want("inspect dsek", false, "no snapshot of dsek")
	s.want("inspect ../desk", false, "lower-case letters")
	s.want("inspect", false, "usage: snapshot inspect VM")
	s.want("ls -o yaml", false, "--output", "table, json")

	results, _, err := s.run("inspect desk -o json")
	var shown snapshots.Listing
	testenv.Must(t, err)
	testenv.Must(t, json.Unmarshal([]byte(results), &shown))
	if shown.Node.ID == "" || shown.Node.ID != shown.Registry.ID || len(shown.Registry.Files) != 5 || !bytes.Contains(shown.Registry.Machine, []byte("team")) {
		t.Error(results)
	}

	s.want("ls --state-dir=/absent", true, "desk - ", "(stored)", "warning: /absent is not")
	s.want("ls --state-dir=/absent --oci-registry=", false, "/absent is not a node's state directory")
	s.want("ls -o json --state-dir=/absent --oci-registry="+s.server.Address+"/empty", true, "[]")
	s.server.Break(testenv.Status(http.StatusBadGateway))
	s.want("ls", false, "desk team/desk", "unknown", "502")
}

func TestVerifyFindsDamageInEitherCopy(t *testing.T) {
	s := newStore(t)
	s.want("verify", true, "unchecked")
	s.push()
	s.want("verify desk --progress", true, "desk on the node 0% |", "desk in the registry 0% |")
	if results, aside, _ := s.run("verify -o json"); strings.Count(results, `"result": "ok"`) != 2 || aside != "" {
		t.Error(results, aside)
	}

	testenv.Flip(t, s.path("data/disk"), 0)
	s.want("verify --local", false, "disk differs from what was saved", "1 of 1 failed")
	s.want("ls", true, "(unreadable)")
	testenv.Flip(t, s.path("data/disk"), 0)

	stored := testenv.Value(testenv.Value(snapshot.OpenRemote(s.server.Address+"/vms", snapshot.Options{}))(t).Lookup(t.Context(), "desk", ""))(t)
	var manifest struct{ Layers []struct{ Digest string } }
	testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(s.server.Blob(stored.Digest)))(t), &manifest))
	testenv.Flip(t, s.server.Blob(manifest.Layers[1].Digest), 40)
	// With both copies damaged, neither is dropped.
	testenv.Flip(t, s.path("data/disk"), 0)
	s.want("verify", false, "2 of 2 failed")
	s.want("gc --all", true, "kept", "does not match its digest")
	testenv.Flip(t, s.path("data/disk"), 0)
	s.want("verify", false, "does not match its digest", "will push its own copy again")
	s.want("gc --all", true, "kept")

	// A guest that has run since must not build on the damage either.
	s.editRecord("stage", `"live"`)
	s.want("verify", false, "will push its own copy again")

	s.editRecord("stage", `"saved"`)
	s.editRecord("snapshot", `{"id": "another"}`)
	s.want("rm --local --force desk", false, "could then pass for the newest")
}

func TestOnlyForceRemovesTheLastCopy(t *testing.T) {
	s := newStore(t)
	s.want("rm desk", false, "--force")
	s.want("rm --local desk", false, "may be the only copy", "--force")
	s.want("gc --all", true, "kept", "Freed 0 B")
	s.push()
	s.want("rm desk", false, "--force")
	s.want("rm desk --force --oci-registry=", false, "it is also in")
	s.want("gc", true, "Freed 0 B")
	s.want("gc --snapshot-budget=1 --dry-run", true, "spare")

	s.server.Break(testenv.Status(http.StatusBadGateway))
	s.want("rm --local desk", false, "502")
	s.want("rm desk --force", false, "502")
	s.server.Break(nil)
	s.want("verify", true, "ok")

	s.want("gc --all -o json", true, `"result": "removed"`)
	s.want("rm --local desk", true, "absent")
	s.want("rm desk", false, "--force")
	s.want("rm desk --force", true, "desk registry", "removed")
	s.want("ls -o json", true, "[]")
}

func TestAnOutdatedTagNeedsNoForce(t *testing.T) {
	s := newStore(t)
	s.push()
	s.editRecord("stage", `"live"`)
	s.want("ls", true, "(outdated)")
	s.want("rm desk", true, "removed")
	testenv.Value(os.Stat(s.path("data/memory")))(t)
}

func TestAMissingKeyIsNamedAndIsNotDamage(t *testing.T) {
	s := newStore(t)
	keys := filepath.Join(s.dir, "keys")
	testenv.Must(t, os.WriteFile(keys, []byte(strings.Repeat("ab", 32)+"\nunencrypted\n"), 0o600))
	t.Setenv("TORPOR_SNAPSHOT_KEY_FILE", keys)
	s.push()
	id := testenv.Value(snapshot.KeyIDs(strings.Repeat("ab", 32)))(t)[0]
	s.want("keys", true, "1 "+id+" 2 none")
	s.want("ls", true, "(stored) "+id)
	s.want("ls --snapshot-key-file=", false, "unknown "+id, "--snapshot-key-file")
}
