package podconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/guest/probe"
)

// maxSeconds is ten years, and keeps a duration from overflowing.
const maxSeconds = 10 * 365 * 24 * 3600

// Seconds converts a number of seconds from a pod to a duration that is neither negative nor able to overflow.
func Seconds(n int64) time.Duration { return time.Duration(min(max(n, 0), maxSeconds)) * time.Second }

// Grace returns how long the pod's containers may take to end after they are signalled.
func Grace(pod *corev1.Pod) time.Duration {
	seconds := cmp.Or(pod.DeletionGracePeriodSeconds, pod.Spec.TerminationGracePeriodSeconds)
	return Seconds(ptr.Deref(seconds, corev1.DefaultTerminationGracePeriodSeconds))
}

// Probes returns the probes of one of a pod's containers.
func Probes(pod *corev1.Pod, c *corev1.Container) (set probe.Set, problems error) {
	one := func(name string, from *corev1.Probe) *probe.Probe {
		if from == nil {
			return nil
		}
		p := &probe.Probe{
			InitialDelay: Seconds(int64(from.InitialDelaySeconds)),
			Period:       Seconds(int64(max(from.PeriodSeconds, 1))),
			Timeout:      Seconds(int64(max(from.TimeoutSeconds, 1))),
			Successes:    int(max(from.SuccessThreshold, 1)),
			Failures:     int(max(from.FailureThreshold, 1)),
			Grace:        Grace(pod),
		}
		if own := from.TerminationGracePeriodSeconds; own != nil {
			p.Grace = Seconds(*own)
		}
		var err error
		p.Check, err = checkOf(from.ProbeHandler, c)
		// As on a kubelet, a probe's command can refer only to variables that have a literal value in the pod.
		v := newVariables()
		for _, variable := range c.Env {
			v.set(variable.Name, variable.Value)
		}
		p.Args = v.expandAll(p.Args)
		problems = errors.Join(problems, wrap(name, err))
		return p
	}
	set = probe.Set{
		Startup:   one("startupProbe", c.StartupProbe),
		Readiness: one("readinessProbe", c.ReadinessProbe),
		Liveness:  one("livenessProbe", c.LivenessProbe),
	}
	return set, problems
}

func checkOf(from corev1.ProbeHandler, c *corev1.Container) (check probe.Check, err error) {
	var port intstr.IntOrString
	switch {
	case from.Exec != nil:
		return probe.Check{Args: from.Exec.Command}, nil
	case from.HTTPGet != nil:
		get := from.HTTPGet
		port = get.Port
		check = probe.Check{Protocol: probe.Protocol(cmp.Or(strings.ToLower(string(get.Scheme)), "http")), Path: get.Path, Headers: http.Header{}}
		check.Host, check.HTTP2 = get.Host, ptr.Deref(get.Protocol, "") == corev1.HTTPProtocolHTTP2
		for _, header := range get.HTTPHeaders {
			check.Headers.Add(header.Name, header.Value)
		}
		if _, err := check.Request(context.Background(), netip.IPv4Unspecified()); err != nil {
			return check, fmt.Errorf("its host %.100q and path %.100q do not make a valid URL", get.Host, get.Path)
		}
	case from.TCPSocket != nil:
		check.Host, port = from.TCPSocket.Host, from.TCPSocket.Port
		check.Protocol = probe.TCP
	case from.GRPC != nil:
		port = intstr.FromInt32(from.GRPC.Port)
		check = probe.Check{Protocol: probe.GRPC, Path: ptr.Deref(from.GRPC.Service, ""), TLS: ptr.Deref(from.GRPC.Mode, "") == corev1.GRPCProbeModeTLS}
	default:
		return check, errors.New("its kind is not supported")
	}
	if n := slices.IndexFunc(c.Ports, func(p corev1.ContainerPort) bool { return port.Type == intstr.String && p.Name == port.StrVal }); n >= 0 {
		port = intstr.FromInt32(c.Ports[n].ContainerPort)
	}
	if number := port.IntValue(); number < 1 || number > 65535 {
		return check, fmt.Errorf("the container has no port %.20q", port.String())
	}
	check.Port = uint16(port.IntValue())
	return check, nil
}
