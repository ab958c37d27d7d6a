package provider

import (
	"context"
	"net/netip"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/provider/internal/apicall"
)

// The node looks for the cluster's DNS every dnsSearch until it has one that works, and then every dnsRecheck.
const dnsSearch, dnsRecheck = 5 * time.Second, time.Minute

// FindClusterDNS returns the address of the cluster's DNS Service, which is invalid if there is none. Distributions
// differ in that Service's name, and agree on its label.
func FindClusterDNS(ctx context.Context, client kubernetes.Interface) (netip.AddrPort, error) {
	const port = 53
	services, err := client.CoreV1().Services(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "k8s-app=kube-dns"})
	if err != nil {
		return netip.AddrPort{}, err
	}
	// The list is sorted by name, so kube-dns comes before a kube-dns-upstream.
	for _, service := range services.Items {
		for _, offered := range service.Spec.Ports {
			for _, text := range service.Spec.ClusterIPs {
				if address, err := netip.ParseAddr(text); err == nil && address.Is4() && offered.Port == port {
					return netip.AddrPortFrom(address, port), nil
				}
			}
		}
	}
	return netip.AddrPort{}, nil
}

// updateClusterDNS gives pods the cluster's DNS, once this host can reach a Service. Pods of a host that cannot
// would otherwise resolve no name at all. It reports whether that has changed their name servers.
func (p *Provider) updateClusterDNS(ctx context.Context) (changed bool) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	service, err := FindClusterDNS(ctx, p.client)
	if err != nil || !service.IsValid() || slices.Contains(p.foundDNS(), service.Addr()) || !p.proxies(ctx, service) {
		return false
	}
	p.clusterDNS.Store(&[]netip.Addr{service.Addr()})
	p.log.Info("pods use the cluster's DNS", "address", service.Addr().String())
	return true
}

func (p *Provider) foundDNS() []netip.Addr {
	if found := p.clusterDNS.Load(); found != nil {
		return *found
	}
	return nil
}

// followClusterDNS passes a change of the cluster's DNS on to every pod, until ctx ends.
func (p *Provider) followClusterDNS(ctx context.Context) {
	if p.foundDNS() == nil {
		p.log.Warn("pods get the host's name servers until the cluster has a DNS Service and this host runs kube-proxy; see `torpor doctor`")
	}
	for ctx.Err() == nil {
		pause := dnsRecheck
		if p.foundDNS() == nil {
			pause = dnsSearch
		}
		if wait.For(ctx, pause); !p.updateClusterDNS(ctx) {
			continue
		}
		pods, _ := p.pods.Lister().List(labels.Everything()) // Listing a cache cannot fail.
		for _, pod := range pods {
			p.syncPod(cache.MetaObjectToName(pod))
		}
	}
}
