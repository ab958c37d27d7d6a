package storage

import (
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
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
