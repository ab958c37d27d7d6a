package provider

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/test/testenv"
)

func TestAPodThatWentWhileTheNodeWasAwayOnlyVanishes(t *testing.T) {
	version := func(uid, number string, deleted bool) *corev1.Pod {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: strings.TrimSuffix(uid, "'"), UID: types.UID(uid), ResourceVersion: number}}
		if deleted {
			pod.DeletionTimestamp = &metav1.Time{}
		}
		return pod
	}
	known := cache.NewStore(cache.MetaNamespaceKeyFunc)
	testenv.Must(t, known.Add(version("forced", "1", false)))
	testenv.Must(t, known.Add(version("heard", "2", true)))
	filter := hideMissedDeletions(&corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "20"}, Items: []corev1.Pod{*version("graceful", "9", true)}}, known)
	for _, c := range []struct {
		kind    watch.EventType
		pod     *corev1.Pod
		becomes watch.EventType
		deleted bool
	}{
		{watch.Modified, version("graceful", "9", true), watch.Modified, true},
		{watch.Modified, version("forced", "10", true), watch.Bookmark, true},
		{watch.Deleted, version("forced", "11", true), watch.Deleted, false},
		{watch.Added, version("forced'", "12", false), watch.Bookmark, false},
		{watch.Deleted, version("forced'", "13", true), watch.Bookmark, true},
		{watch.Deleted, version("heard", "20", true), watch.Deleted, true},
		{watch.Added, version("later", "21", false), watch.Added, false},
		{watch.Deleted, version("later", "100", true), watch.Deleted, true},
	} {
		event, kept := filter(watch.Event{Type: c.kind, Object: c.pod})
		if pod := event.Object.(*corev1.Pod); !kept || event.Type != c.becomes || pod.DeletionTimestamp != nil != c.deleted || pod.ResourceVersion != c.pod.ResourceVersion {
			t.Errorf("version %s becomes %s %v", c.pod.ResourceVersion, event.Type, pod.ObjectMeta)
		}
	}
}
