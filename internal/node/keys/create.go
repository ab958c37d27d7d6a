package keys

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

// ErrLost means that the cluster has had the Secret, and has it no longer.
var ErrLost = errors.New("no new key is made in its place; put it back from your backup, or from credentials/snapshot-keys in any node's state directory")

// Ensure makes the cluster's first key, and reports whether it has. It never makes a second. The client must be an administrator's.
func Ensure(ctx context.Context, client kubernetes.Interface, namespace string) (made bool, err error) {
	// This ConfigMap outlives the Secret's namespace.
	notes, note := client.CoreV1().ConfigMaps(metav1.NamespaceSystem), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: SecretName},
		Data:       map[string]string{"note": fmt.Sprintf("This cluster has had the Secret %s/%s, so Torpor makes no new snapshot key for it.", namespace, SecretName)},
	}
	_, err = client.CoreV1().Secrets(namespace).Get(ctx, SecretName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = notes.Get(ctx, note.Name, metav1.GetOptions{})
		if err == nil {
			return false, fmt.Errorf("the Secret %s/%s is gone, and %w", namespace, SecretName, ErrLost)
		}
		if apierrors.IsNotFound(err) {
			err = create(ctx, client, namespace)
			made = err == nil
		}
	}
	// Another administrator may be doing the same.
	if err == nil || apierrors.IsAlreadyExists(err) {
		_, err = notes.Create(ctx, note, metav1.CreateOptions{})
	}
	if apierrors.IsAlreadyExists(err) {
		err = nil
	}
	return made, err
}

func create(ctx context.Context, client kubernetes.Interface, namespace string) error {
	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: "torpor.vm/backend"})
	if err != nil {
		return err
	}
	key := make([]byte, 32)
	_, _ = rand.Read(key) // It never fails.
	text := fmt.Sprintf("%x\n", key)
	if len(nodes.Items) > 0 {
		text += "unencrypted # This opens the snapshots from before the key. Remove it once `torpor snapshot ls` shows none.\n"
	}
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: SecretName}, StringData: map[string]string{secretField: text}}
	_, err = client.CoreV1().Secrets(namespace).Create(ctx, secret, metav1.CreateOptions{})
	return err
}
