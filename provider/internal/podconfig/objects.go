package podconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/torpor/torpor/internal/base/backoff"
)

var rewatch = backoff.Policy{First: 100 * time.Millisecond, Max: 10 * time.Second}

type kind string

const (
	secret    kind = "Secret"
	configMap kind = "ConfigMap"
)

type reference struct {
	kind            kind
	namespace, name string
}

func (r reference) String() string { return fmt.Sprintf("the %s %.253q", r.kind, r.name) }

// content is the data of a Secret or ConfigMap. A ConfigMap's binary data may become files, but not variables.
type content struct{ text, binary map[string][]byte }

func (c *content) files() map[string][]byte {
	all := map[string][]byte{}
	maps.Copy(all, c.text)
	maps.Copy(all, c.binary)
	return all
}

// object is a Secret or ConfigMap that is being watched. Source.mu guards its fields.
type object struct {
	users map[*podCache]bool
	stop  func()
	// asked is closed after the first answer or failure.
	asked chan struct{}
	// If content and problem are both nil, the API server has said that the object does not exist.
	content *content
	problem error
}

// read returns an object's content, and starts to watch it if no pod does yet. An optional object that does not
// exist has empty content.
func (b builder) read(of kind, name string, optional *bool) (*content, error) {
	ref := reference{of, b.pod.Namespace, name}
	b.mu.Lock()
	o := b.objects[ref]
	if b.pods[string(b.pod.UID)] != b.podCache {
		b.mu.Unlock()
		return nil, errors.New("the pod is gone")
	}
	if o == nil {
		ctx, stop := context.WithCancel(b.Source.ctx)
		o = &object{users: map[*podCache]bool{}, stop: stop, asked: make(chan struct{}), problem: errors.New("the API server has not answered")}
		b.objects[ref] = o
		b.watchers.Go(func() { b.follow(ctx, ref, o) })
	}
	o.users[b.podCache] = true
	b.mu.Unlock()

	select {
	case <-o.asked:
	case <-b.ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case o.content != nil:
		return o.content, nil
	case o.problem != nil:
		return nil, wrap(ref.String(), o.problem)
	case isSet(optional):
		return &content{}, nil
	default:
		return nil, fmt.Errorf("%s does not exist", ref)
	}
}

func isSet(flag *bool) bool { return flag != nil && *flag }

// follow keeps an object up to date until ctx ends. During an outage, the object keeps its last content.
func (s *Source) follow(ctx context.Context, ref reference, o *object) {
	answered, known := false, false
	set := func(found runtime.Object, err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err == nil {
			o.content = contentOf(found)
			o.problem = nil
			known = true
			for user := range o.users {
				user.signal()
			}
		} else if !known {
			o.problem = err
		}
		if !answered {
			answered = true
			close(o.asked)
		}
	}
	for attempt := 0; ; attempt++ {
		began := time.Now()
		if err := s.listAndWatch(ctx, ref, func(found runtime.Object) { set(found, nil) }); err != nil {
			set(nil, err)
		}
		if time.Since(began) > rewatch.Max {
			attempt = 0
		}
		if cancelled := rewatch.Sleep(ctx, attempt); cancelled != nil {
			return
		}
	}
}

// listAndWatch calls report with each version of an object until the watch ends. It passes nil if the object does
// not exist.
func (s *Source) listAndWatch(ctx context.Context, ref reference, report func(runtime.Object)) error {
	secrets := s.Client.CoreV1().Secrets(ref.namespace)
	configMaps := s.Client.CoreV1().ConfigMaps(ref.namespace)
	options := metav1.SingleObject(metav1.ObjectMeta{Name: ref.name})
	var list runtime.Object
	startWatch := secrets.Watch
	err := s.requests.Within(ctx, requestTimeout, func(ctx context.Context) (err error) {
		if ref.kind == secret {
			list, err = secrets.List(ctx, options)
		} else {
			list, err = configMaps.List(ctx, options)
			startWatch = configMaps.Watch
		}
		return err
	})
	if err != nil {
		return err
	}
	items, itemsErr := meta.ExtractList(list)
	options.ResourceVersion, err = meta.NewAccessor().ResourceVersion(list)
	if err := cmp.Or(err, itemsErr); err != nil {
		return err
	}
	if len(items) == 0 {
		report(nil)
	} else {
		report(items[0])
	}

	changes, err := startWatch(ctx, options)
	if err != nil {
		return err
	}
	defer changes.Stop()
	defer context.AfterFunc(ctx, changes.Stop)()
	for change := range changes.ResultChan() {
		switch change.Type {
		case watch.Added, watch.Modified:
			report(change.Object)
		case watch.Deleted:
			report(nil)
		case watch.Error:
			return nil
		}
	}
	return nil
}

func contentOf(found runtime.Object) *content {
	switch found := found.(type) {
	case *corev1.Secret:
		return &content{text: found.Data}
	case *corev1.ConfigMap:
		c := &content{text: map[string][]byte{}, binary: found.BinaryData}
		for key, value := range found.Data {
			c.text[key] = []byte(value)
		}
		return c
	default:
		return nil
	}
}
