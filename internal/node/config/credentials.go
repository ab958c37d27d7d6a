package config

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api"
)

// deploy/account.yaml creates the nodes' service account and its token under these names.
const (
	AccountNamespace = "torpor-vms"
	accountSecret    = "torpor-node"
)

// NodeCredentials returns a kubeconfig for nodes. The settings must have an administrator's credentials.
// If server is empty, nodes get the URL that the administrator uses.
func (s *Settings) NodeCredentials(ctx context.Context, server string, warn func(error)) ([]byte, error) {
	client, err := s.Client()
	if err != nil {
		return nil, err
	}
	secret, err := client.CoreV1().Secrets(AccountNamespace).Get(ctx, accountSecret, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("%w; apply the manifests with kubectl apply -k, as an administrator", err)
	}
	if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 {
		return nil, errors.New("the cluster has not issued the account's token yet; try again in a few seconds")
	}
	admin, err := s.restConfig()
	if err != nil {
		return nil, err
	}
	if admin.CAFile != "" {
		admin.CAData, err = os.ReadFile(admin.CAFile)
		if err != nil {
			return nil, err
		}
	}
	if server == "" {
		server = admin.Host
		if strings.Contains(server, "//127.") || strings.Contains(server, "//localhost") || strings.Contains(server, "//[::1]") {
			warn(fmt.Errorf("only this machine reaches %s; for other hosts, give --server", server))
		}
	}
	cluster := &kubeconfig.Cluster{
		Server:                   server,
		CertificateAuthorityData: admin.CAData,
		TLSServerName:            admin.ServerName,
		InsecureSkipTLSVerify:    admin.Insecure,
	}
	return clientcmd.Write(kubeconfig.Config{
		Clusters:       map[string]*kubeconfig.Cluster{"cluster": cluster},
		AuthInfos:      map[string]*kubeconfig.AuthInfo{accountSecret: {Token: string(secret.Data[corev1.ServiceAccountTokenKey])}},
		Contexts:       map[string]*kubeconfig.Context{"torpor": {Cluster: "cluster", AuthInfo: accountSecret}},
		CurrentContext: "torpor",
	})
}
