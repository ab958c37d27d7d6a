package podconfig

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// These are the limits of the C library's resolver and of the kernel.
const (
	maxServers  = 3
	maxSearches = 32
	maxHostname = 64
)

// Resolver is the content of a resolv.conf.
type Resolver struct {
	Servers         []netip.Addr
	Search, Options []string
}

// ParseResolver reads the text of a resolv.conf.
func ParseResolver(text string) (r Resolver) {
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(strings.ReplaceAll(line, ";", "#"), "#")
		switch words := strings.Fields(line); {
		case len(words) < 2:
		case words[0] == "nameserver":
			if server, err := netip.ParseAddr(words[1]); err == nil {
				r.Servers = append(r.Servers, server)
			}
		case words[0] == "search", words[0] == "domain":
			r.Search = slices.DeleteFunc(words[1:], func(domain string) bool { return domain == "." })
		case words[0] == "options":
			r.Options = append(r.Options, words[1:]...)
		}
	}
	return r
}

func (r Resolver) String() string {
	var text strings.Builder
	if len(r.Search) > 0 {
		fmt.Fprintln(&text, "search", strings.Join(r.Search, " "))
	}
	for _, server := range r.Servers {
		fmt.Fprintln(&text, "nameserver", server)
	}
	if len(r.Options) > 0 {
		fmt.Fprintln(&text, "options", strings.Join(strings.Fields(strings.Join(r.Options, " ")), " "))
	}
	return text.String()
}

// DNS is a node's configuration of name resolution for pods.
type DNS struct {
	// Cluster lists the cluster's name servers. If there are none, Found does, unless it is nil.
	// While that has none either, every pod gets Default.
	Cluster []netip.Addr
	Found   func() []netip.Addr
	Domain  string
	Default Resolver
}

// For returns the resolver that a pod's dnsPolicy and dnsConfig ask for.
func (d DNS) For(pod *corev1.Pod) Resolver {
	r := d.Default
	if len(d.Cluster) == 0 && d.Found != nil {
		d.Cluster = d.Found()
	}
	if policy := pod.Spec.DNSPolicy; policy == corev1.DNSNone {
		r = Resolver{}
	} else if policy != corev1.DNSDefault && len(d.Cluster) > 0 {
		clusterDomains := []string{pod.Namespace + ".svc." + d.Domain, "svc." + d.Domain, d.Domain}
		r = Resolver{Servers: d.Cluster, Search: append(clusterDomains, r.Search...), Options: []string{"ndots:5"}}
	}
	r = Resolver{slices.Clone(r.Servers), slices.Clone(r.Search), slices.Clone(r.Options)}
	if own := pod.Spec.DNSConfig; own != nil {
		for _, text := range own.Nameservers {
			if server, err := netip.ParseAddr(text); err == nil {
				r.Servers = append(r.Servers, server)
			}
		}
		r.Search = append(r.Search, own.Searches...)
		for _, option := range own.Options {
			r.Options = slices.DeleteFunc(r.Options, func(other string) bool { return strings.HasPrefix(other+":", option.Name+":") })
			r.Options = append(r.Options, strings.TrimSuffix(option.Name+":"+ptr.Deref(option.Value, ""), ":"))
		}
	}
	r.Servers = distinct(r.Servers, maxServers)
	r.Search = distinct(r.Search, maxSearches)
	return r
}

// distinct removes duplicates and keeps at most the first few values, in order.
func distinct[T comparable](all []T, most int) (kept []T) {
	for _, one := range all {
		if !slices.Contains(kept, one) && len(kept) < most {
			kept = append(kept, one)
		}
	}
	return kept
}

// names returns the pod's hostname, and its fully qualified name if it has a subdomain.
func (d DNS) names(pod *corev1.Pod) (short, full string) {
	if override := pod.Spec.HostnameOverride; override != nil {
		return *override, ""
	}
	short = cmp.Or(pod.Spec.Hostname, strings.TrimRight(fmt.Sprintf("%.63s", pod.Name), "-."))
	if pod.Spec.Subdomain != "" {
		full = fmt.Sprintf("%s.%s.%s.svc.%s", short, pod.Spec.Subdomain, pod.Namespace, d.Domain)
	}
	return short, full
}

// Hostname returns the hostname to set in the guest's kernel.
func (d DNS) Hostname(pod *corev1.Pod) (string, error) {
	short, full := d.names(pod)
	if full == "" || !isSet(pod.Spec.SetHostnameAsFQDN) {
		return short, nil
	}
	if len(full) > maxHostname {
		return short, fmt.Errorf("setHostnameAsFQDN: %s has over %d characters; shorten the hostname or the subdomain", full, maxHostname)
	}
	return full, nil
}

// hosts returns the content of the guest's /etc/hosts.
func (d DNS) hosts(pod *corev1.Pod, address netip.Addr) string {
	short, full := d.names(pod)
	var text strings.Builder
	fmt.Fprintf(&text, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n%s\t%s\n", address, strings.TrimSpace(full+"\t"+short))
	for _, alias := range pod.Spec.HostAliases {
		fmt.Fprintf(&text, "%s\t%s\n", alias.IP, strings.Join(alias.Hostnames, "\t"))
	}
	return text.String()
}
