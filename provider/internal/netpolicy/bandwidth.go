package netpolicy

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/provider/keys"
)

// These are a kubelet's bounds for a bandwidth, in bits per second.
const minBandwidth, maxBandwidth = 1e3, 1e15

func bandwidthOf(pod *corev1.Pod) (bridge.Bandwidth, error) {
	read := func(key string) (uint64, error) {
		text, set := pod.Annotations[key]
		if !set {
			return 0, nil
		}
		const longest = 32
		q, err := resource.ParseQuantity(fmt.Sprintf("%.*s", longest, strings.TrimSpace(text)))
		if bits := q.AsApproximateFloat64(); err == nil && len(text) <= longest && bits >= minBandwidth && bits <= maxBandwidth {
			return uint64(bits), nil
		}
		return 0, fmt.Errorf("%s: %.32q is not a number of bits per second from 1k to 1P, such as 10M", key, text)
	}
	in, inErr := read(keys.IngressBandwidthAnnotation)
	out, outErr := read(keys.EgressBandwidthAnnotation)
	return bridge.Bandwidth{Ingress: in, Egress: out}, cmp.Or(inErr, outErr)
}
