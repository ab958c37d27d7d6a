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
	"k8s.io/utils/ptr"
)

// serviceCache holds the service variables that were fetched last. Pods that start together share one request.
type serviceCache struct {
	mu sync.Mutex
	// namespace is empty if the variables were for a pod that turns service links off.
	namespace string
	asked     time.Time
	entries   []string
}

// get returns the variables for a namespace if they were requested after the given time, and otherwise nil.
func (c *serviceCache) get(namespace string, after time.Time) []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.namespace != namespace || !c.asked.After(after) {
		return nil
	}
	return c.entries
}

func (c *serviceCache) put(namespace string, asked time.Time, entries []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.namespace, c.asked, c.entries = namespace, asked, entries
}

// loadServiceVariables fetches them once for each pod, because a pod sees the Services that existed at its start.
func (b builder) loadServiceVariables() error {
	if b.services != nil {
		return nil
	}
	namespace := b.pod.Namespace
	if !ptr.Deref(b.pod.Spec.EnableServiceLinks, true) {
		namespace = ""
	}
	began := time.Now()
	err := b.requests.Within(b.ctx, requestTimeout, func(ctx context.Context) (err error) {
		b.services = b.serviceCache.get(namespace, began)
		if b.services != nil {
			return nil
		}
		asked := time.Now()
		b.services, err = b.fetchServices(ctx, namespace)
		if err == nil {
			b.serviceCache.put(namespace, asked, b.services)
		}
		return err
	})
	return wrap("the service variables", err)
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

// serviceVariables returns the variables that a kubelet sets for a Service, including those in the style of Docker
// links.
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
		number := fmt.Sprint(port.Port)
		protocol := strings.ToLower(string(port.Protocol))
		link := "PORT_" + number + "_" + protocol
		url := protocol + "://" + net.JoinHostPort(ip, number)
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
