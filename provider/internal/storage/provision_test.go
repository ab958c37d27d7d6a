package storage

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

// The race detector finds a write that the reader does not happen to meet.
func TestMakingTheControllerLeavesTheSchemeToItsReaders(t *testing.T) {
	client := kubernetes.NewForConfigOrDie(&rest.Config{Host: "127.0.0.1:1"})
	s := New(Config{Client: client, Editor: client})
	var making sync.WaitGroup
	defer making.Wait()
	making.Go(func() { s.newController(t.Context()) })
	for range 100_000 {
		if _, _, err := scheme.Scheme.ObjectKinds(&corev1.Pod{}); err != nil {
			t.Fatal(err)
		}
	}
}

func TestDeletingAVolumeThatAnotherNodeHasDeletedSucceeds(t *testing.T) {
	for status, succeeds := range map[int]bool{http.StatusNotFound: true, http.StatusForbidden: false} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		t.Cleanup(server.Close)
		editor := sharedEditor{kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL})}
		if err := editor.CoreV1().PersistentVolumes().Delete(t.Context(), "pvc-1", metav1.DeleteOptions{}); (err == nil) != succeeds {
			t.Errorf("the answer %d gives %v", status, err)
		}
	}
}
