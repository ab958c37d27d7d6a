package architecture

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestEveryPackageIsInTheArchitectureAndHasAComment(t *testing.T) {
	root, rows, promised := os.DirFS("../.."), map[string]int{}, map[string]bool{}
	_, table, _ := strings.Cut(string(testenv.Value(fs.ReadFile(root, "docs/architecture.md"))(t)), "| Package |")
	table, _, _ = strings.Cut(table, "\n\n")
	for n, line := range strings.Split(table, "\n") {
		first, _, _ := strings.Cut(line, " | ")
		for _, quoted := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(first, -1) {
			testenv.Value(fs.Stat(root, quoted[1]))(t)
			rows[quoted[1]] = n
		}
	}
	rowOf := func(dir string) int {
		for rows[dir] == 0 && dir != "." {
			dir = path.Dir(dir)
		}
		return rows[dir]
	}

	testenv.Must(t, fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file := testenv.Value(parser.ParseFile(token.NewFileSet(), name, testenv.Value(fs.ReadFile(root, name))(t), parser.PackageClauseOnly|parser.ParseComments))(t)
		dir := path.Dir(name)
		promised[dir] = promised[dir] || file.Doc != nil
		return nil
	}))
	for dir, has := range promised {
		if !has || rowOf(dir) == 0 {
			t.Errorf("%s has no package comment, or no row", dir)
		}
	}
}
