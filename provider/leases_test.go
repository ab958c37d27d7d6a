package provider

import (
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func decodeFixture(t *testing.T, name string, edit func(string) string) (ownership.Lease, error) {
	text := edit(string(testenv.Value(os.ReadFile("testdata/" + name))(t)))
	return decodeLease(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name: "vm-1", UID: "l", ResourceVersion: "7", CreationTimestamp: metav1.Unix(1000, 0),
		Labels: map[string]string{namespaceLabel: "team"}, Annotations: map[string]string{leaseAnnotation: text},
	}})
}

func TestLeasesOfEachVersionOpenAndANewerIsRefused(t *testing.T) {
	same := func(text string) string { return text }
	entry := ownership.Entry{Node: "node-1", Machine: "m7ycxhvmylj4zkznm274ynj4zu", Pod: spec.Pod{UID: "u1", Namespace: "team", Name: "desk"}, Owner: "o1", Snapshot: "S1"}
	want := ownership.Lease{Namespace: "team", Name: "vk-team-desk", Entries: []ownership.Entry{entry}, Created: time.Unix(1000, 0), Version: "l 7"}
	if got := testenv.Value(decodeFixture(t, "lease-v1.json", same))(t); !reflect.DeepEqual(got, want) || leaseName("team", "vk-team-desk") != "vm-de6513ca7d3233a198c432f64615a2ff" {
		t.Errorf("%+v, in the Lease %s", got, leaseName("team", "vk-team-desk"))
	}
	lost := testenv.Value(decodeFixture(t, "lease-v1.json", strings.NewReplacer("node-1", "", "S1", "").Replace))(t)
	if e := lost.Entries[0]; !e.Released || e.Snapshot != "" {
		t.Errorf("lost state reads as %+v", e)
	}

	entry.NamespaceUID, entry.HandedFrom, entry.Controller, entry.MAC = "n2", "n1", "StatefulSet/desk", "02:00:00:00:00:01"
	entry.Repository, entry.Digest, entry.Recheck = "vk-team-desk", "sha256:0123", true
	entry.Copies = []ownership.NodeCopy{{Node: "node-2", Machine: "older", Snapshot: "S1"}}
	ended := ownership.Entry{NamespaceUID: "n0", Node: "node-2", Machine: "ended", Released: true, Discarded: true, Copies: []ownership.NodeCopy{{Node: "node-3", Machine: "kept", Discarded: true}}}
	want.Entries, want.Created = []ownership.Entry{ended, entry}, time.Time{}
	if got := testenv.Value(decodeFixture(t, "lease-v2.json", same))(t); !reflect.DeepEqual(got, want) {
		t.Errorf("%+v", got)
	}

	for text, says := range map[string]string{`{"version": 3}`: "newer release", "": "vm-1", `{"version": 1}`: "names no machine", `{"version": 2}`: "no entry"} {
		_, err := decodeFixture(t, "lease-v2.json", func(string) string { return text })
		testenv.Refused(t, err, says)
	}
}
