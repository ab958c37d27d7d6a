package provider

import (
	"os"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/testenv"
)

func TestADeedOfVersion1OpensAndANewerIsRefused(t *testing.T) {
	fixture := string(testenv.Value(os.ReadFile("testdata/deed-v1.json"))(t))
	read := func(text string) (machine.Deed, error) {
		return deedOf(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "vm-1", UID: "l", ResourceVersion: "7", Annotations: map[string]string{deedAnnotation: text}}})
	}
	want := machine.Deed{Node: "node-1", Machine: "m7ycxhvmylj4zkznm274ynj4zu", Pod: machine.Pod{UID: "u1", Namespace: "team", Name: "desk"}, Owner: "o1", Snapshot: "S1", Version: "l 7"}
	if got := testenv.Value(read(fixture))(t); got != want || leaseName("team", "vk-team-desk") != "vm-de6513ca7d3233a198c432f64615a2ff" {
		t.Errorf("%+v, in the Lease %s", got, leaseName("team", "vk-team-desk"))
	}
	for text, says := range map[string]string{strings.Replace(fixture, ":1,", ":2,", 1): "newer release", "": "vm-1", `{"version": 1}`: "names no machine"} {
		_, err := read(text)
		testenv.Refused(t, err, says)
	}
}
