package provider

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/test/testenv"
)

func matches(t *testing.T, path, pattern string) (all []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(string(testenv.Value(os.ReadFile(path))(t)), -1) {
		all = append(all, match[1])
	}
	return all
}

func TestTheManualListsExactlyTheAnnotationsAndReasons(t *testing.T) {
	keys := append(matches(t, "internal/keys/keys.go", `= "(.+)"`), machine.RestoreOlderAnnotation, machine.DeclareLostAnnotation)
	testenv.WantListed(t, "../docs/reference/annotations.md", "# Annotations", keys)
	testenv.WantListed(t, "../docs/concepts/pods.md", "## Reasons", lifecycle.Reasons())

	manual := string(testenv.Value(os.ReadFile("../docs/concepts/pods.md"))(t))
	for _, path := range testenv.Value(filepath.Glob("../internal/machine/*.go"))(t) {
		for _, event := range matches(t, path, `tell\([^"\n]*(?:true|false), "(\w+)"`) {
			if !strings.Contains(manual, "`"+event+"`") {
				t.Errorf("the manual lacks the event %s", event)
			}
		}
	}
}

func TestEveryLinkInTheManualLeadsSomewhere(t *testing.T) {
	for _, page := range slices.Concat(testenv.Value(filepath.Glob("../*.md"))(t), testenv.Value(filepath.Glob("../docs/*.md"))(t), testenv.Value(filepath.Glob("../docs/*/*.md"))(t)) {
		for _, link := range matches(t, page, `\]\(([^):]+)\)`) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			_, err := os.Stat(target)
			found := err == nil && anchor == ""
			if err == nil && anchor != "" {
				for _, heading := range matches(t, target, `(?m)^#+ (.+)$`) {
					found = found || anchor == strings.NewReplacer(" ", "-", "'", "", ",", "").Replace(strings.ToLower(heading))
				}
			}
			if !found {
				t.Errorf("%s links to %s", page, link)
			}
		}
	}
}
