package podconfig

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func TestEachClaimIsOneDiskWhateverTheOrderOfThePodsVolumes(t *testing.T) {
	var pod corev1.Pod
	testenv.Must(t, yaml.UnmarshalStrict([]byte(`
metadata: {name: desk}
spec:
  initContainers: [{name: setup, volumeMounts: [{name: twin, mountPath: /twin}]}]
  containers: [{name: main, volumeDevices: [{name: raw, devicePath: /dev/raw}]}]
  volumes:
    - {name: scratch, ephemeral: {}}
    - {name: home, persistentVolumeClaim: {claimName: shared, readOnly: true}}
    - {name: twin, persistentVolumeClaim: {claimName: shared}}
    - {name: raw, persistentVolumeClaim: {claimName: block, readOnly: true}}
    - {name: cache, emptyDir: {}}
`), &pod))
	want := []Claim{
		{Name: "shared", Volume: "home", Serial: "home", Mounted: true},
		{Name: "block", Volume: "raw", Serial: "raw", ReadOnly: true},
		{Name: "desk-scratch", Volume: "scratch", Serial: "scratch", Ephemeral: true},
	}
	if got := Claims(&pod); !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// A full-OS guest's fstab has these.
func TestSerialNumbersNeverChange(t *testing.T) {
	for volume, want := range map[string]string{
		"home": "home", "exactly-twenty-chars": "exactly-twenty-chars", "disk0": "disk0-b8c9291a", "a-name-of-twenty-one-": "a-name-of-t-25b5050a", "a-name-of-twenty-one-more": "a-name-of-t-697c3b0d",
	} {
		if got := spec.SerialFor(volume); got != want || !spec.Serial.MatchString(got) {
			t.Errorf("%s has the serial number %s, want %s", volume, got, want)
		}
	}
}
