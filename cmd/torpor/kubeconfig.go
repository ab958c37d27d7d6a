package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api"
)

// The Secret of deploy/account.yaml.
const accountNamespace, accountSecret = "torpor-vms", "torpor-node"

func kubeconfigCommand() *cobra.Command {
	s, server := new(settings), ""
	cmd := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Print credentials for nodes, using an administrator's",
		Long: "Print credentials for nodes, using an administrator's from KUBECONFIG or ~/.kube/config.\n\n" +
			"Apply the manifests first. Whoever has the result can read every Secret, so keep it to root.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			text, err := s.nodeCredentials(cmd.Context(), server, output{aside: cmd.ErrOrStderr()})
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&s.kubeconfig, "kubeconfig", variable("KUBECONFIG"), "the administrator's")
	cmd.Flags().StringVar(&server, "server", "", "the API server's URL for nodes, if it is not the administrator's")
	return cmd
}

func (s *settings) nodeCredentials(ctx context.Context, server string, out output) ([]byte, error) {
	client, err := s.client()
	if err != nil {
		return nil, err
	}
	secret, err := client.CoreV1().Secrets(accountNamespace).Get(ctx, accountSecret, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("%w; apply the manifests with kubectl apply -k, as an administrator", err)
	} else if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 {
		return nil, errors.New("the cluster has not issued the account's token yet; try again")
	}
	admin, err := s.cluster()
	if err != nil {
		return nil, err
	}
	if admin.CAFile != "" {
		admin.CAData, err = os.ReadFile(admin.CAFile)
	}
	if server == "" {
		if server = admin.Host; strings.Contains(server, "//127.") || strings.Contains(server, "//localhost") || strings.Contains(server, "//[::1]") {
			out.warn(fmt.Errorf("only this machine reaches %s; for other hosts, give --server", server))
		}
	}
	text, writeErr := clientcmd.Write(kubeconfig.Config{
		Clusters:       map[string]*kubeconfig.Cluster{"cluster": {Server: server, CertificateAuthorityData: admin.CAData, TLSServerName: admin.ServerName, InsecureSkipTLSVerify: admin.Insecure}},
		AuthInfos:      map[string]*kubeconfig.AuthInfo{accountSecret: {Token: string(secret.Data[corev1.ServiceAccountTokenKey])}},
		Contexts:       map[string]*kubeconfig.Context{"torpor": {Cluster: "cluster", AuthInfo: accountSecret}},
		CurrentContext: "torpor",
	})
	return text, errors.Join(err, writeErr)
}
