package podspec

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/snapshot"
)

func TestHistoryAnnotationsAreReadOrIgnoredByName(t *testing.T) {
	for _, c := range []struct {
		key, text string
		want      spec.VM
		ignored   bool
	}{
		{keys.CheckpointEveryAnnotation, " 15M\r\n", spec.VM{CheckpointEvery: 15 * time.Minute, KeepCheckpoints: 10}, false},
		{keys.CheckpointEveryAnnotation, "1s", spec.VM{KeepCheckpoints: 10}, true},
		{keys.CheckpointEveryAnnotation, "daily", spec.VM{KeepCheckpoints: 10}, true},
		{keys.CheckpointKeepAnnotation, "3\n", spec.VM{KeepCheckpoints: 3}, false},
		{keys.CheckpointKeepAnnotation, "0", spec.VM{KeepCheckpoints: 1000}, true},
		{keys.CheckpointKeepAnnotation, "all", spec.VM{KeepCheckpoints: 1000}, true},
		{keys.RollbackAnnotation, " desk.safe@Again\n", spec.VM{KeepCheckpoints: 10, Rollback: spec.Rollback{Request: "desk.safe@Again", Checkpoint: "desk.safe"}}, false},
		{keys.RollbackAnnotation, "../other/desk.safe", spec.VM{KeepCheckpoints: 10}, true},
		{keys.RollbackAnnotation, "desk.safe@" + strings.Repeat("x", 320), spec.VM{KeepCheckpoints: 10}, true},
		{keys.RebootAnnotation, "now", spec.VM{KeepCheckpoints: 10, Reboot: "now"}, false},
		{keys.RebootAnnotation, strings.Repeat("x", 321), spec.VM{KeepCheckpoints: 10}, true},
	} {
		var got spec.VM
		pod := podtest.With(t, podtest.Annotation(c.key, c.text))
		applyHistory(pod, &got)
		if ignored := strings.Join(Ignored(pod), ""); !reflect.DeepEqual(got, c.want) || strings.Contains(ignored, c.key) != c.ignored {
			t.Errorf("%s: %q gives %+v, and says %q", c.key, c.text, got, ignored)
		}
	}
}

func TestACheckpointToStartFromIsAnObjectsName(t *testing.T) {
	if got := specOf(t, podtest.Annotation(keys.FromCheckpointAnnotation, " desk.safe\n")); got.From.Checkpoint != "desk.safe" || got.Refusal != "" {
		t.Errorf("%+v", got)
	}
	if got := specOf(t, podtest.Annotation(keys.FromCheckpointAnnotation, "other/desk.safe")); !strings.Contains(got.Refusal, keys.FromCheckpointAnnotation) {
		t.Errorf("%+v", got)
	}
}

func TestThePluginAndTheRegistryAgreeOnTheLongestName(t *testing.T) {
	if api.MaxVMName != snapshot.MaxName {
		t.Errorf("%d and %d", api.MaxVMName, snapshot.MaxName)
	}
}
