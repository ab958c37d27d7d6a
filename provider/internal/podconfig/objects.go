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

// content is that of an object. Binary is for files only.
type content struct{ text, binary map[string][]byte }

func (c *content) files() map[string][]byte {
	all := map[string][]byte{}
	maps.Copy(all, c.text)
	maps.Copy(all, c.binary)
	return all
}

// object is one that is watched. The source's lock guards it.
type object struct {
	users map[*holder]bool
	stop  func()
	// asked is closed by the first answer or failure.
	asked chan struct{}
	// Without content, a nil problem proves that there is no such object.
	content *content
	problem error
}

// read returns empty content for an optional object that does not exist.
func (g gathering) read(of kind, name string, optional *bool) (*content, error) {
	ref := reference{of, g.pod.Namespace, name}
	g.mu.Lock()
	o := g.objects[ref]
	if g.pods[string(g.pod.UID)] != g.holder {
		g.mu.Unlock()
		return nil, errors.New("the pod is gone")
	} else if o == nil {
		ctx, stop := context.WithCancel(g.Source.ctx)
		o = &object{users: map[*holder]bool{}, stop: stop, asked: make(chan struct{}), problem: errors.New("the API server has not answered")}
		g.objects[ref] = o
		g.watchers.Go(func() { g.follow(ctx, ref, o) })
	}
	o.users[g.holder] = true
	g.mu.Unlock()

	select {
	case <-o.asked:
	case <-g.ctx.Done():
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case o.content != nil:
		return o.content, nil
	case o.problem != nil:
		return nil, missing(ref.String(), o.problem)
	case isSet(optional):
		return &content{}, nil
	default:
		return nil, fmt.Errorf("%s does not exist", ref)
	}
}

func isSet(flag *bool) bool { return flag != nil && *flag }

// follow keeps what was last seen through an outage.
func (s *Source) follow(ctx context.Context, ref reference, o *object) {
	answered, known := false, false
	set := func(found runtime.Object, err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err == nil {
			o.content, o.problem, known = contentOf(found), nil, true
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
		if rewatch.Sleep(ctx, attempt) != nil {
			return
		}
	}
}

// listAndWatch reports nil for an object that does not exist.
func (s *Source) listAndWatch(ctx context.Context, ref reference, report func(runtime.Object)) error {
	secrets, configMaps := s.Client.CoreV1().Secrets(ref.namespace), s.Client.CoreV1().ConfigMaps(ref.namespace)
	options := metav1.SingleObject(metav1.ObjectMeta{Name: ref.name})
	var list runtime.Object
	startWatch := secrets.Watch
	err := s.requests.Within(ctx, patience, func(ctx context.Context) (err error) {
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
	report(append(items, nil)[0])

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
