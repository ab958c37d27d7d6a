package manual

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

const (
	root            = "../../"
	podsPage        = root + "docs/concepts/pods.md"
	annotationsPage = root + "docs/reference/annotations.md"
)

// files returns the files below dir whose names match the pattern. It fails if there are none.
func files(t *testing.T, dir, pattern string) []string {
	t.Helper()
	var found []string
	testenv.Must(t, filepath.WalkDir(root+dir, func(path string, _ fs.DirEntry, err error) error {
		if err == nil && testenv.Value(filepath.Match(pattern, filepath.Base(path)))(t) {
			found = append(found, path)
		}
		return err
	}))
	if len(found) == 0 {
		t.Fatalf("%s has no file %s", dir, pattern)
	}
	return found
}

// matches returns the first group of every match of the pattern in the files.
func matches(t *testing.T, pattern string, paths ...string) []string {
	t.Helper()
	expression := regexp.MustCompile(pattern)
	var all []string
	for _, path := range paths {
		for _, match := range expression.FindAllSubmatch(testenv.Value(os.ReadFile(path))(t), -1) {
			all = append(all, string(match[1]))
		}
	}
	return all
}

func TestTheManualListsExactlyTheAnnotations(t *testing.T) {
	keys := matches(t, `= "(.+/.+)"`, files(t, "provider", "keys.go")...)
	keys = append(keys, spec.RestoreOlderAnnotation, spec.DeclareLostAnnotation)
	testenv.WantListed(t, annotationsPage, "# Annotations", keys)
}

func TestTheManualListsExactlyTheReasons(t *testing.T) {
	testenv.WantListed(t, podsPage, "## Reasons", lifecycle.Reasons())
}

func TestTheManualListsEveryEvent(t *testing.T) {
	events := matches(t, `\.(?:Normal|Warning)\([\w.()]+, "(\w+)"`, files(t, "internal/machine", "*.go")...)
	if len(events) == 0 {
		t.Fatal("the pattern finds no event in internal/machine")
	}
	listed := matches(t, "`(\\w+)`", podsPage)
	for _, event := range events {
		if !slices.Contains(listed, event) {
			t.Errorf("%s lacks the event %s", podsPage, event)
		}
	}
}

func TestEveryLinkInTheManualLeadsSomewhere(t *testing.T) {
	pages := append(testenv.Value(filepath.Glob(root+"*.md"))(t), files(t, "docs", "*.md")...)
	for _, page := range pages {
		for _, link := range matches(t, `\]\(([^):]+)\)`, page) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s: %v", page, link, err)
			} else if anchor != "" && !slices.Contains(anchors(t, target), anchor) {
				t.Errorf("%s links to %s, but that page has no such heading", page, link)
			}
		}
	}
}

// anchors returns the names by which links refer to a page's headings.
func anchors(t *testing.T, page string) []string {
	t.Helper()
	slug := strings.NewReplacer(" ", "-", "'", "", ",", "")
	var all []string
	for _, heading := range matches(t, `(?m)^#+ (.+)$`, page) {
		all = append(all, slug.Replace(strings.ToLower(heading)))
	}
	return all
}

func TestTheReadmeLinksToEveryPage(t *testing.T) {
	links := matches(t, `\]\(([^)#]+)`, root+"README.md")
	for _, page := range files(t, "docs", "*.md") {
		if !slices.Contains(links, strings.TrimPrefix(page, root)) {
			t.Errorf("README.md has no link to %s", page)
		}
	}
}
