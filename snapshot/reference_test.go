package snapshot

import (
	"regexp"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestEachNameAndTagHasItsOwnValidTagInASingleRepository(t *testing.T) {
	r := testenv.Value(OpenRemote("r.example/vms", Options{Layout: SingleRepository}))(t)
	valid, long := regexp.MustCompile(`^\w[\w.-]{0,127}$`), strings.Repeat("a", 116)
	taken := map[string]bool{}
	for _, vm := range []string{"a", "a.b", "a_b", "a__b", "a-b", "a/b", "a/b/c", long, long + "a", long + "aa", long + "ab", strings.Repeat("a/", 74) + "a", strings.Repeat("a", MaxName)} {
		for _, tag := range []string{HibernateTag, LatestTag, "b", "b..c", "_b", "b.", strings.Repeat("v", 127) + "1", strings.Repeat("v", 127) + "2"} {
			joined := r.At(tag).tagOf(vm)
			if !valid.MatchString(joined) || taken[joined] {
				t.Errorf("%s:%s becomes %s, which is not valid or is taken", vm, tag, joined)
			}
			taken[joined] = true
			if gotVM, gotTag := splitTag(joined); strings.Contains(joined, beforeHash) != (gotVM == "") || gotVM != "" && (gotVM != vm || gotTag != tag) {
				t.Errorf("%s is read as %s:%s", joined, gotVM, gotTag)
			}
		}
	}
}

// Stored snapshots are found by these tags, so they must never change. The hash covers the name, a
// colon and the tag.
func TestTagsInASingleRepositoryStayAsTheyAre(t *testing.T) {
	r := testenv.Value(OpenRemote("r.example/vms", Options{Layout: SingleRepository}))(t)
	for vm, want := range map[string]string{
		"desk": "desk..hibernate", "base/go": "base._go..hibernate",
		strings.Repeat("a", 118): strings.Repeat("a", 40) + ".-18400483e5b72eae00cc2d8380ddbfc782bb7003..hibernate",
	} {
		if got := r.Reference(vm); got != "r.example/vms:"+want {
			t.Errorf("%s is at %s", vm, got)
		}
	}
}

func TestABadLayoutIsNamed(t *testing.T) {
	_, err := OpenRemote("r.example", Options{Layout: SingleRepository})
	testenv.Refused(t, err, "must have a path")
	_, err = OpenRemote("r.example/vms", Options{Layout: "flat"})
	testenv.Refused(t, err, `"flat"`, "per-vm")
}
