// Package demo tells Torpor's story in a lab, and fails if any of it is untrue.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lab"
)

const (
	limit = 15 * time.Minute
	// heartbeat is the longest that the story stays silent.
	heartbeat = 10 * time.Second
)

var poll = backoff.Policy{First: 50 * time.Millisecond, Max: 50 * time.Millisecond}

type story struct {
	lab    *lab.Inside
	client kubernetes.Interface
	out    io.Writer

	pod *corev1.Pod
	// began is the start of the scene, and spoke the time of its last line.
	began, spoke time.Time
	state        string
	told         map[types.UID]corev1.Event
}

// Tell runs inside a lab that has no pods yet.
func Tell(ctx context.Context, in *lab.Inside, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	client, err := lab.Client()
	if err != nil {
		return err
	}
	s := &story{lab: in, client: client, out: out, told: map[types.UID]corev1.Event{}}
	for _, part := range []func(context.Context) error{s.hibernateAndWake, s.sleep, s.lateLease, s.metrics} {
		if err := part(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *story) scene(title string) {
	fmt.Fprintf(s.out, "\n%s\n", title)
	s.began, s.spoke = time.Now(), time.Now()
}

func (s *story) say(format string, args ...any) {
	fmt.Fprintf(s.out, "  %5.1fs  %s\n", time.Since(s.began).Seconds(), fmt.Sprintf(format, args...))
	s.spoke = time.Now()
}

func (s *story) hibernateAndWake(ctx context.Context) error {
	s.scene("1. An ordinary pod boots as a VM")
	if err := s.create(ctx, "desk"); err != nil {
		return err
	}
	before, err := s.token(ctx)
	if err != nil {
		return err
	}
	address := s.pod.Status.PodIP

	s.scene("2. It hibernates: kubectl annotate pod desk " + lab.HibernateAnnotation + "=true")
	if err := lab.Annotate(ctx, s.client, s.pod, lab.HibernateAnnotation, "true"); err != nil {
		return err
	}
	if err := s.follow(ctx, s.in("hibernated")); err != nil {
		return err
	}
	bytes, err := strconv.ParseFloat(s.pod.Annotations["torpor.vm/snapshot-bytes"], 64)
	if err != nil {
		return fmt.Errorf("the pod does not say how large its snapshot is: %w", err)
	}
	s.say("hibernated in %.1f s; the registry holds %.0f bytes (%.1f MiB) for a guest of %s",
		time.Since(s.began).Seconds(), bytes, bytes/(1<<20), s.pod.Spec.Containers[0].Resources.Limits.Memory())

	s.scene("3. It wakes: kubectl annotate pod desk " + lab.HibernateAnnotation + "-")
	if err := lab.Annotate(ctx, s.client, s.pod, lab.HibernateAnnotation, ""); err != nil {
		return err
	}
	after, err := s.token(ctx)
	if err != nil {
		return err
	}
	if after != before || s.pod.Status.PodIP != address {
		return errors.New("the guest came back with another token or address")
	}
	s.say("same token, same address: the process never noticed")
	return nil
}

func (s *story) sleep(ctx context.Context) error {
	s.scene("4. It may sleep when idle: kubectl annotate pod desk " + lab.SleepAnnotation + "=3s")
	before, err := s.token(ctx)
	if err != nil {
		return err
	}
	if err := lab.Annotate(ctx, s.client, s.pod, lab.SleepAnnotation, "3s"); err != nil {
		return err
	}
	if err := s.follow(ctx, func() bool { return lab.Asleep(s.pod) == corev1.ConditionTrue }); err != nil {
		return err
	}
	if !s.in("ready")() {
		return errors.New("the pod is not ready while it sleeps")
	}
	s.say("asleep, with no hypervisor; the pod is still ready at %s", s.pod.Status.PodIP)

	s.scene("5. One request wakes it")
	after, err := lab.Get(ctx, "http://"+s.pod.Status.PodIP+"/")
	if err != nil || after != before {
		return errors.Join(errors.New("the first request did not get the same token"), err)
	}
	s.say("the first try gets the same token, after %d ms", time.Since(s.began).Milliseconds())
	return s.follow(ctx, s.heard("Roused"))
}

// heard reports whether the story has told of such an event.
func (s *story) heard(reason string) func() bool {
	return func() bool {
		return slices.ContainsFunc(slices.Collect(maps.Values(s.told)), func(e corev1.Event) bool { return e.Reason == reason })
	}
}

func (s *story) lateLease(ctx context.Context) error {
	s.scene("6. DHCP is cut off, and a second pod boots. It waits past the warning, and does not fail")
	if err := errors.Join(s.lab.Fault(ctx, "dhcp", true), s.create(ctx, "late")); err != nil {
		return err
	}
	if err := s.follow(ctx, s.heard("AddressOverdue")); err != nil {
		return err
	}

	s.scene("7. DHCP is back. No one touches the pod")
	if err := s.lab.Fault(ctx, "dhcp", false); err != nil {
		return err
	}
	_, err := s.token(ctx)
	return err
}

func (s *story) metrics(ctx context.Context) error {
	s.scene("8. What Prometheus scrapes (without buckets and zeros)")
	page, err := lab.Get(ctx, os.Getenv("LAB_METRICS_URL"))
	for line := range strings.Lines(page) {
		ours := strings.HasPrefix(line, "torpor_") || strings.HasPrefix(line, "cocoon_vk_")
		if ours && !strings.Contains(line, "_bucket{") && !strings.HasSuffix(line, " 0\n") {
			fmt.Fprint(s.out, "  ", line)
		}
	}
	return err
}

func (s *story) create(ctx context.Context, name string) error {
	pod, err := lab.Pod(name)
	if err == nil {
		s.pod, err = s.client.CoreV1().Pods(pod.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	}
	return err
}

// token waits for the pod to be ready, and asks its guest.
func (s *story) token(ctx context.Context) (token string, err error) {
	if err := s.follow(ctx, s.in("ready")); err != nil {
		return "", err
	}
	url := "http://" + s.pod.Status.PodIP + "/"
	// Ready says that the command runs, and not that it listens yet.
	if err := s.follow(ctx, func() bool { token, err = lab.Get(ctx, url); return err == nil }); err != nil {
		return "", err
	}
	s.say("GET %s answers the token %s, which exists only in the guest's memory", url, token)
	return token, nil
}

func (s *story) in(state string) func() bool {
	return func() bool { return s.pod.Annotations[lab.StateAnnotation] == state }
}

// follow shows what happens to the pod until done says so.
func (s *story) follow(ctx context.Context, done func() bool) error {
	return poll.Until(ctx, func() (bool, error) {
		pod, podErr := s.client.CoreV1().Pods(s.pod.Namespace).Get(ctx, s.pod.Name, metav1.GetOptions{})
		events, eventsErr := lab.Events(ctx, s.client, s.pod)
		if err := errors.Join(podErr, eventsErr); err != nil {
			return false, err
		}
		s.pod = pod
		for _, event := range slices.DeleteFunc(events, func(e corev1.Event) bool { return s.told[e.UID].UID != "" }) {
			s.told[event.UID] = event
			s.say("%s event %s: %s", event.Type, event.Reason, event.Message)
		}
		state := pod.Annotations[lab.StateAnnotation]
		line := strings.TrimSuffix(state+": "+pod.Annotations[lab.MessageAnnotation], ": ")
		if line != s.state && line != "" {
			s.say("%s", line)
		} else if time.Since(s.spoke) > heartbeat {
			s.say("still %s", state)
		}
		s.state = line
		if state == "failed" {
			return false, errors.New("the pod failed")
		}
		return done(), nil
	})
}
