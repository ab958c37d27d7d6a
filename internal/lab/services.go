package lab

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	serviceCIDR = "10.202.0.0/24"
	apiService  = "10.202.0.1"
	// DNSService is the address of the cluster's DNS Service.
	DNSService = "10.202.0.10"
	// CoreDNS runs on the hub, like the rest of the control plane.
	dnsPort, dnsReadyAddress = "1053", "127.0.0.1:8181"
)

const corefile = `.:` + dnsPort + ` {
	bind ` + hubAddress + `
	ready ` + dnsReadyAddress + `
	errors
	kubernetes cluster.local in-addr.arpa {
		kubeconfig ../admin.kubeconfig lab
		pods insecure
	}
}
`

const dnsManifest = `
{apiVersion: v1, kind: Service, metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns}},
  spec: {clusterIP: ` + DNSService + `, ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}},
  addressType: IPv4, endpoints: [{addresses: [` + hubAddress + `]}], ports: [{name: dns, port: ` + dnsPort + `, protocol: UDP}, {name: dns-tcp, port: ` + dnsPort + `}]}
`

// startDNS starts CoreDNS and gives it its Service. It answers only for the cluster's own names.
func (in *Inside) startDNS(ctx context.Context) (service, error) {
	create := exec.CommandContext(ctx, "kubectl", "create", "--validate=false", "--filename=-")
	create.Stdin = strings.NewReader("---" + dnsManifest)
	if err := runQuietly(create); err != nil {
		return service{}, err
	}
	if err := os.WriteFile(in.path("Corefile"), []byte(corefile), 0o600); err != nil {
		return service{}, err
	}
	return in.start("coredns", nil, "coredns", "-conf", "../Corefile")
}

// startProxy starts kube-proxy for a node, as the unit of a host with only Torpor does. It leaves alone the
// kernel's settings for connection tracking, which belong to the whole machine.
func (in *Inside) startProxy(n node) (service, error) {
	return in.start("kube-proxy-"+n.name(), []string{"TORPOR_ENV_FILE=" + os.DevNull},
		"nsenter", "--net="+in.path(n.name(), "net"), filepath.Join(in.programs, "torpor"), "kube-proxy",
		"--node-name="+n.name(), "--state-dir="+in.StateDir(n.name()), "--kubeconfig="+in.Kubeconfig(n.name()), "--",
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0", "--oom-score-adj=0")
}

func (n node) proxyHealth() string { return fmt.Sprintf("http://%s:10256/livez", n.address()) }
