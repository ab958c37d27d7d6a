package podspec

import (
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
)

func TestSleepNeedsATimeThatIsUnderstood(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"5m": 5 * time.Minute, "1H30m": 90 * time.Minute, "1s": time.Second, "": 0, "0": 0, "0s": 0,
		"300": -1, "true": -1, "1d": -1, "999ms": -1, "-5m": -1, "9999999h": -1,
	} {
		pod := podtest.With(t, podtest.Annotation(keys.SleepAnnotation, " "+text+"\r\n"))
		spec, ignored := standard.Intent(pod, lifecycle.Run).Spec, strings.Join(Ignored(pod), "")
		if spec.SleepAfter != max(want, 0) || spec.Refusal != "" || strings.Contains(ignored, "such as 90s") != (want < 0) {
			t.Errorf("%q gives %s, and says %q", text, spec.SleepAfter, ignored+spec.Refusal)
		}
	}
}

func TestAPodSleepsOnlyIfThatIsSafe(t *testing.T) {
	for _, c := range []struct {
		controller, key, text string
		sleeps                bool
		ignored               string
	}{
		{"Job", "other", "", false, keys.SleepInJobAnnotation},
		{"Job", keys.SleepInJobAnnotation, "True\n", true, ""},
		{"Job", keys.SleepInJobAnnotation, "yes", false, `only "true" counts`},
		{"ReplicaSet", keys.WakeScheduleAnnotation, " 55 7 * * MON-FRI\r\n", true, ""},
		{"ReplicaSet", keys.WakeScheduleAnnotation, "CRON_TZ=Europe/Oslo 0 3 * * *", true, ""},
		{"ReplicaSet", keys.WakeScheduleAnnotation, "@daily", true, ""},
		{"ReplicaSet", keys.WakeScheduleAnnotation, "mornings", false, "stays awake"},
		{"ReplicaSet", keys.WakeScheduleAnnotation, "CRON_TZ=Atlantis 0 3 * * *", false, "stays awake"},
		{"ReplicaSet", keys.WakeScheduleAnnotation, "TZ=", false, "stays awake"},
		{"ReplicaSet", keys.WakeScheduleAnnotation, "0 0 30 2 *", false, "stays awake"},
	} {
		pod := controlledBy(t, c.controller, map[string]string{keys.SleepAnnotation: "1m", c.key: c.text})
		wanted, ignored := standard.Intent(pod, lifecycle.Run).Spec, strings.Join(Ignored(pod), "")
		scheduled := c.sleeps && c.key == keys.WakeScheduleAnnotation
		if wanted.SleepAfter > 0 != c.sleeps || wanted.WakeSchedule != "" != scheduled || ignored == "" != c.sleeps || !strings.Contains(ignored, c.ignored) {
			t.Errorf("%+v gives %s and %q, and says %q", c, wanted.SleepAfter, wanted.WakeSchedule, ignored)
		}
	}
}
