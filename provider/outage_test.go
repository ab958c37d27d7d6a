package provider

import (
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/lifecycle"
)

func TestAPodThatWasRemovedByForceFromAFrozenNodeKeepsItsVM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var o outage
		want := func(uid string, grace int64, want lifecycle.Want) {
			t.Helper()
			if got := o.want(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid), DeletionTimestamp: &metav1.Time{}, DeletionGracePeriodSeconds: &grace}}); got != want {
				t.Errorf("%s wants %d", uid, got)
			}
		}
		o.answered()
		want("heard", 0, lifecycle.Delete)
		want("graceful", 30, lifecycle.Delete)
		time.Sleep(time.Minute)
		want("graceful", 0, lifecycle.Delete)
		want("patient", 30, lifecycle.Delete)
		want("first", 0, lifecycle.Keep)
		o.answered()
		want("second", 0, lifecycle.Keep)
		time.Sleep(catchUpTime)
		want("first", 0, lifecycle.Keep)
		want("later", 0, lifecycle.Delete)
	})
}
