package podconfig

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// links has the last service variables that were fetched, which serve each pod that was waiting by then.
type links struct {
	mu sync.Mutex
	// namespace is empty for a pod that wants no links.
	namespace string
	asked     time.Time
	entries   []string
}

// linkServices asks once for each pod, since the variables are those of its start.
func (g gathering) linkServices() error {
	if g.services != nil {
		return nil
	}
	namespace, began, last := g.pod.Namespace, time.Now(), &g.links
	if on := g.pod.Spec.EnableServiceLinks; on != nil && !*on {
		namespace = ""
	}
	return missing("the service variables", g.requests.Within(g.ctx, patience, func(ctx context.Context) (err error) {
		last.mu.Lock()
		if last.namespace == namespace && last.asked.After(began) {
			g.services = last.entries
		}
		if last.mu.Unlock(); g.services != nil {
			return nil
		}
		asked := time.Now()
		if g.services, err = g.fetchServices(ctx, namespace); err == nil {
			last.mu.Lock()
			defer last.mu.Unlock()
			last.namespace, last.asked, last.entries = namespace, asked, g.services
		}
		return err
	}))
}

func (s *Source) fetchServices(ctx context.Context, namespace string) ([]string, error) {
	entries := []string{}
	if master, err := s.Client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{}); err == nil {
		entries = append(entries, serviceVariables(*master)...)
	} else if !apierrors.IsNotFound(err) || apierrors.IsUnexpectedServerError(err) {
		return nil, err
	}
	if namespace == "" {
		return entries, nil
	}
	list, err := s.Client.CoreV1().Services(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, service := range list.Items {
		entries = append(entries, serviceVariables(service)...)
	}
	return entries, nil
}

// serviceVariables include those of Docker's links.
func serviceVariables(service corev1.Service) (entries []string) {
	ip, ports := service.Spec.ClusterIP, service.Spec.Ports
	if ip == "" || ip == corev1.ClusterIPNone || len(ports) == 0 {
		return nil
	}
	add := func(name, value string) {
		entries = append(entries, strings.ToUpper(strings.ReplaceAll(service.Name+"_"+name, "-", "_"))+"="+value)
	}
	add("SERVICE_HOST", ip)
	for n, port := range ports {
		number, protocol := fmt.Sprint(port.Port), strings.ToLower(string(port.Protocol))
		link, url := "PORT_"+number+"_"+protocol, protocol+"://"+net.JoinHostPort(ip, number)
		if n == 0 {
			add("SERVICE_PORT", number)
			add("PORT", url)
		}
		if port.Name != "" {
			add("SERVICE_PORT_"+port.Name, number)
		}
		add(link, url)
		add(link+"_PROTO", protocol)
		add(link+"_PORT", number)
		add(link+"_ADDR", ip)
	}
	return entries
}
