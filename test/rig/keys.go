package rig

import (
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/testenv"
)

// KeysSecret is the name of the Secret that has the snapshot keys, in the namespace torpor-vms.
const KeysSecret = "torpor-snapshot-keys"

// ClusterKeys returns the text of the keys in the cluster's Secret.
func (r *Rig) ClusterKeys() string {
	return string(testenv.Value(r.Client.CoreV1().Secrets("torpor-vms").Get(r.Ctx, KeysSecret, metav1.GetOptions{}))(r).Data["keys"])
}

// SetClusterKeys makes the Secret anew.
func (r *Rig) SetClusterKeys(text string) {
	r.MustKubectl("delete", "secret", KeysSecret, "--namespace=torpor-vms", "--ignore-not-found")
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: KeysSecret}, StringData: map[string]string{"keys": text}}
	testenv.Value(r.Client.CoreV1().Secrets("torpor-vms").Create(r.Ctx, secret, metav1.CreateOptions{}))(r)
}

// AwaitKeys waits until a node's copy of the keys has the given beginning.
func (r *Rig) AwaitKeys(node, begin string) {
	testenv.Eventually(r, func() error {
		text, _ := os.ReadFile(filepath.Join(r.Lab.StateDir(node), "credentials", "snapshot-keys"))
		return Same(node+" has the keys", strings.HasPrefix(string(text), begin), true)
	})
}
