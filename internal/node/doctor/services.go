package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/node/kubeproxy"
	"github.com/torpor/torpor/provider"
)

// checkServices says which kind of host this is, and tries the address of the API server's own Service.
func (d *doctor) checkServices(ctx context.Context, client kubernetes.Interface) {
	const check = "services"
	host, fix := "this host has only Torpor", "install kube-proxy and nft, and run `systemctl enable --now torpor-kube-proxy`"
	if kubeproxy.BesideKubelet() {
		host, fix = "this host is also a kubelet's node", "repair the kube-proxy that the cluster runs on it, and do not start a second one"
	}
	service, err := client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	var address netip.AddrPort
	if err == nil && len(service.Spec.Ports) > 0 {
		address, err = netip.ParseAddrPort(fmt.Sprint(service.Spec.ClusterIP, ":", service.Spec.Ports[0].Port))
	}
	if err == nil {
		err = kubeproxy.Try(ctx, address)
	}
	if err != nil {
		d.warn(check, fmt.Errorf("%s, and guests cannot reach Services: %w", host, err), fix)
		return
	}
	d.pass(check, "%s, and the cluster IP %s answers", host, address.Addr())

	if len(d.DNS.Cluster) > 0 {
		return
	}
	switch dns, err := provider.FindClusterDNS(ctx, client); {
	case err != nil, !dns.IsValid():
		d.warn("dns", errors.Join(errors.New("kube-system has no DNS Service with the label k8s-app=kube-dns"), err), "set TORPOR_CLUSTER_DNS")
	case kubeproxy.Try(ctx, dns) != nil:
		d.warn("dns", fmt.Errorf("the cluster's DNS at %s does not answer", dns.Addr()), "check that this host has a route to the DNS pods")
	default:
		d.pass("dns", "the cluster's DNS at %s answers", dns.Addr())
	}
}

// checkNode reports what the cluster's Node says is wrong, if the node has registered.
func (d *doctor) checkNode(ctx context.Context, client kubernetes.Interface) {
	node, err := client.CoreV1().Nodes().Get(ctx, d.Node.Name, metav1.GetOptions{})
	if err != nil {
		return
	}
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeNetworkUnavailable && c.Status == corev1.ConditionTrue {
			d.warn("subnet", errors.New(c.Message), "new pods wait until that is put right")
		}
	}
	if node.Spec.ProviderID == "" {
		d.warn("provider id", errors.New("the Node has none, so a cloud's controller may delete it during an outage"),
			fmt.Sprintf(`as an administrator, run: kubectl patch node %[1]s --patch '{"spec": {"providerID": "torpor://%[1]s"}}'`, d.Node.Name))
	}
}
