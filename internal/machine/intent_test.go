package machine

import (
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/image"
)

func TestPodAndImageCombineAsInKubernetes(t *testing.T) {
	from := image.Config{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}, User: "app:staff"}
	for want, spec := range map[string]Spec{
		"entry cmd as app:staff": {},
		"command as app:staff":   {Command: []string{"command"}},
		"entry args as 7":        {Args: []string{"args"}, User: "7"},
		"command args as app:8":  {Command: []string{"command"}, Args: []string{"args"}, Group: "8"},
		"entry cmd as 7:8":       {User: "7", Group: "8"},
	} {
		if w := spec.workload(from); strings.Join(w.Args, " ")+" as "+w.User != want {
			t.Errorf("%+v, want %s", w, want)
		}
	}
}
