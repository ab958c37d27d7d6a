// Package demo shows a VM boot, hibernate, wake, go back to a checkpoint and sleep in a lab. It checks each claim that it prints.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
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
	// heartbeat is the longest that the demo goes without printing a line.
	heartbeat = 10 * time.Second
)

var poll = backoff.Policy{First: 50 * time.Millisecond, Max: 50 * time.Millisecond}

type demo struct {
	lab    *lab.Inside
	client kubernetes.Interface
	out    io.Writer

	pod *corev1.Pod
	// began is when the current scene started, and printed is when its last line was printed.
	began, printed time.Time
	state          string
	events         map[types.UID]corev1.Event
}

// Run plays the demo in a lab that has no pods yet.
func Run(ctx context.Context, in *lab.Inside, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	client, err := lab.Client()
	if err != nil {
		return err
	}
	d := &demo{lab: in, client: client, out: out, events: map[types.UID]corev1.Event{}}
	for _, part := range []func(context.Context) error{d.hibernateAndWake, d.rollBack, d.sleep, d.lateLease, d.metrics} {
		if err := part(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (d *demo) scene(title string) {
	fmt.Fprintf(d.out, "\n%s\n", title)
	d.began = time.Now()
	d.printed = d.began
}

func (d *demo) say(format string, args ...any) {
	fmt.Fprintf(d.out, "  %5.1fs  %s\n", time.Since(d.began).Seconds(), fmt.Sprintf(format, args...))
	d.printed = time.Now()
}

func (d *demo) hibernateAndWake(ctx context.Context) error {
	d.scene("1. An ordinary pod boots as a VM")
	if err := d.create(ctx, "desk"); err != nil {
		return err
	}
	before, err := d.token(ctx)
	if err != nil {
		return err
	}
	address := d.pod.Status.PodIP

	d.scene("2. It hibernates: kubectl annotate pod desk " + lab.HibernateAnnotation + "=true")
	if err := lab.Annotate(ctx, d.client, d.pod, lab.HibernateAnnotation, "true"); err != nil {
		return err
	}
	if err := d.follow(ctx, d.inState("hibernated")); err != nil {
		return err
	}
	bytes, err := strconv.ParseFloat(d.pod.Annotations["torpor.vm/snapshot-bytes"], 64)
	if err != nil {
		return fmt.Errorf("the pod does not say how large its snapshot is: %w", err)
	}
	d.say("hibernated in %.1f s; the registry holds %.0f bytes (%.1f MiB) for a guest of %s",
		time.Since(d.began).Seconds(), bytes, bytes/(1<<20), d.pod.Spec.Containers[0].Resources.Limits.Memory())

	d.scene("3. It wakes: kubectl annotate pod desk " + lab.HibernateAnnotation + "-")
	if err := lab.Annotate(ctx, d.client, d.pod, lab.HibernateAnnotation, ""); err != nil {
		return err
	}
	after, err := d.token(ctx)
	if err != nil {
		return err
	}
	if after != before || d.pod.Status.PodIP != address {
		return errors.New("the guest came back with another token or address")
	}
	d.say("same token, same address: the process never noticed")
	return nil
}

func (d *demo) rollBack(ctx context.Context) error {
	d.scene("4. It gets a checkpoint, and then loses its token")
	before, err := d.token(ctx)
	if err == nil {
		err = d.kubectl(ctx, "torpor", "checkpoint", "desk", "safe")
	}
	if err == nil {
		err = d.kubectl(ctx, "exec", "desk", "--", "rm", "/dev/shm/www/index.html")
	}
	if err != nil {
		return err
	}
	if page, _ := lab.Get(ctx, "http://"+d.pod.Status.PodIP+"/"); page == before {
		return errors.New("the guest still has its token")
	}

	d.scene("5. It goes back")
	if err := d.kubectl(ctx, "torpor", "rollback", "desk", "safe"); err != nil {
		return err
	}
	after, err := d.token(ctx)
	if err != nil || after != before {
		return errors.Join(errors.New("the rollback did not bring the token back"), err)
	}
	d.say("the same pod has its token again")
	return nil
}

func (d *demo) kubectl(ctx context.Context, args ...string) error {
	d.say("kubectl %s", strings.Join(args, " "))
	if said, err := exec.CommandContext(ctx, "kubectl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, said)
	}
	return nil
}

func (d *demo) sleep(ctx context.Context) error {
	d.scene("6. It may sleep when idle: kubectl annotate pod desk " + lab.SleepAnnotation + "=3s")
	before, err := d.token(ctx)
	if err != nil {
		return err
	}
	if err := lab.Annotate(ctx, d.client, d.pod, lab.SleepAnnotation, "3s"); err != nil {
		return err
	}
	if err := d.follow(ctx, func() bool { return lab.Asleep(d.pod) == corev1.ConditionTrue }); err != nil {
		return err
	}
	if !d.inState("ready")() {
		return errors.New("the pod is not ready while it sleeps")
	}
	d.say("asleep, with no hypervisor; the pod is still ready at %s", d.pod.Status.PodIP)

	d.scene("7. One request wakes it")
	after, err := lab.Get(ctx, "http://"+d.pod.Status.PodIP+"/")
	if err != nil || after != before {
		return errors.Join(errors.New("the first request did not get the same token"), err)
	}
	d.say("the first try gets the same token, after %d ms", time.Since(d.began).Milliseconds())
	return d.follow(ctx, d.sawEvent("Roused"))
}

// sawEvent returns a function that reports whether an event with the reason has been printed.
func (d *demo) sawEvent(reason string) func() bool {
	return func() bool {
		return slices.ContainsFunc(slices.Collect(maps.Values(d.events)), func(e corev1.Event) bool { return e.Reason == reason })
	}
}

func (d *demo) lateLease(ctx context.Context) error {
	d.scene("8. DHCP is cut off, and a second pod boots. It waits past the warning, and does not fail")
	if err := errors.Join(d.lab.Fault(ctx, "dhcp", true), d.create(ctx, "late")); err != nil {
		return err
	}
	if err := d.follow(ctx, d.sawEvent("AddressOverdue")); err != nil {
		return err
	}

	d.scene("9. DHCP is back. No one touches the pod")
	if err := d.lab.Fault(ctx, "dhcp", false); err != nil {
		return err
	}
	_, err := d.token(ctx)
	return err
}

func (d *demo) metrics(ctx context.Context) error {
	d.scene("10. What Prometheus scrapes (without buckets and zeros)")
	page, err := lab.Get(ctx, os.Getenv("LAB_METRICS_URL"))
	for line := range strings.Lines(page) {
		ours := strings.HasPrefix(line, "torpor_") || strings.HasPrefix(line, "cocoon_vk_")
		if ours && !strings.Contains(line, "_bucket{") && !strings.HasSuffix(line, " 0\n") {
			fmt.Fprint(d.out, "  ", line)
		}
	}
	return err
}

func (d *demo) create(ctx context.Context, name string) error {
	pod, err := lab.Pod(name)
	if err == nil {
		d.pod, err = d.client.CoreV1().Pods(pod.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	}
	return err
}

// token waits for the pod to be ready, and returns the token that its guest serves.
func (d *demo) token(ctx context.Context) (token string, err error) {
	if err := d.follow(ctx, d.inState("ready")); err != nil {
		return "", err
	}
	url := "http://" + d.pod.Status.PodIP + "/"
	// Ready means that the command runs. It may not be listening yet.
	answers := func() bool {
		token, err = lab.Get(ctx, url)
		return err == nil
	}
	if err := d.follow(ctx, answers); err != nil {
		return "", err
	}
	d.say("GET %s answers the token %s, which exists only in the guest's memory", url, token)
	return token, nil
}

func (d *demo) inState(state string) func() bool {
	return func() bool { return d.pod.Annotations[lab.StateAnnotation] == state }
}

// follow prints the pod's events and changes of state until done returns true.
func (d *demo) follow(ctx context.Context, done func() bool) error {
	return poll.Until(ctx, func() (bool, error) {
		pod, podErr := d.client.CoreV1().Pods(d.pod.Namespace).Get(ctx, d.pod.Name, metav1.GetOptions{})
		events, eventsErr := lab.Events(ctx, d.client, d.pod)
		if err := errors.Join(podErr, eventsErr); err != nil {
			return false, err
		}
		d.pod = pod
		for _, event := range events {
			if _, seen := d.events[event.UID]; seen {
				continue
			}
			d.events[event.UID] = event
			d.say("%s event %s: %s", event.Type, event.Reason, event.Message)
		}
		state := pod.Annotations[lab.StateAnnotation]
		line := strings.TrimSuffix(state+": "+pod.Annotations[lab.MessageAnnotation], ": ")
		if line != d.state && line != "" {
			d.say("%s", line)
		} else if time.Since(d.printed) > heartbeat {
			d.say("still %s", state)
		}
		d.state = line
		if state == "failed" {
			return false, fmt.Errorf("the pod %s failed: %s", pod.Name, pod.Annotations[lab.MessageAnnotation])
		}
		return done(), nil
	})
}
