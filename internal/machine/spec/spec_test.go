package spec

import (
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/snapshot"
)

func TestPodAndImageCombineAsInKubernetes(t *testing.T) {
	from := image.Config{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}, User: "app:staff"}
	as := func(user, group string, command, args []string) PodConfig {
		return PodConfig{PodConfig: guest.PodConfig{Container: guest.Container{Workload: &guest.Workload{User: user, Group: group, Command: command, Args: args}}}}
	}
	for want, config := range map[string]PodConfig{
		"entry cmd as app:staff": as("", "", nil, nil),
		"command as app:staff":   as("", "", []string{"command"}, nil),
		"entry args as 7":        as("7", "", nil, []string{"args"}),
		"command args as app:8":  as("", "8", []string{"command"}, []string{"args"}),
		"entry cmd as 7:8":       as("7", "8", nil, nil),
	} {
		if w := config.WithMainRoot("", from).Workload; strings.Join(w.Args, " ")+" as "+w.User != want {
			t.Errorf("%+v, want %s", w, want)
		}
	}
}

func TestNamesThatTheNodeMakesAreValidAndOutOfAPodsReach(t *testing.T) {
	for _, vm := range []string{"desk", strings.Repeat("a", snapshot.MaxName)} {
		first, later := Name{"team", vm}.Repositories("first"), Name{"team", vm}.Repositories("later")
		if !slices.Equal(first[:2], later[:2]) || first[2] == later[2] || first[1] == (Name{"other", vm}).Repositories("first")[1] {
			t.Errorf("two namespaces of one name have %q and %q", first, later)
		}
		for _, made := range []string{first[1], first[2], LostName(vm, "0123456789")} {
			if snapshot.CheckName(made) != nil || CheckName(made) == nil {
				t.Errorf("%q is no valid repository, or a pod could ask for it", made)
			}
		}
	}
}
