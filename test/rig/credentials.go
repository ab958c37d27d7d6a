package rig

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/torpor/torpor/deploy"
	"github.com/torpor/torpor/test/testenv"
)

// Admit lets a node join, and returns the path of its kubeconfig. The arguments go to `torpor kubeconfig`.
func (r *Rig) Admit(node string, args ...string) string {
	r.Helper()
	path := filepath.Join(r.ScratchDir(), "kubeconfig")
	text := testenv.Value(exec.CommandContext(r.Ctx, "torpor", append([]string{"kubeconfig", node}, args...)...).Output())(r)
	testenv.Must(r, os.WriteFile(path, text, 0o600))
	return path
}

// KubeconfigFor returns the path of a kubeconfig with the token of a service account, which it creates.
func (r *Rig) KubeconfigFor(namespace, account string) string {
	r.Helper()
	r.Apply("{apiVersion: v1, kind: ServiceAccount, metadata: {name: " + account + ", namespace: " + namespace + "}}")
	config, path := testenv.Value(clientcmd.LoadFromFile(os.Getenv("KUBECONFIG")))(r), filepath.Join(r.ScratchDir(), "kubeconfig")
	config.AuthInfos["admin"].Token = strings.TrimSpace(r.MustKubectl("create", "token", account, "--namespace="+namespace, "--duration=24h"))
	testenv.Must(r, clientcmd.WriteToFile(*config, path))
	return path
}

// SharedCredentials returns the path of a kubeconfig that any node may use, as in the release ba9b68e.
func (r *Rig) SharedCredentials() string {
	r.Apply(deploy.OtherCredentials)
	return r.KubeconfigFor("torpor-vms", "torpor-node")
}
