package podconfig

import (
	"cmp"
	"context"
	"fmt"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A token is replaced after four fifths of its life or a day, as on a kubelet.
const (
	oldestToken = 24 * time.Hour
	tokenRetry  = 10 * time.Second
)

type token struct {
	text           string
	renew, expires time.Time
}

// token returns a service account token that is bound to the pod. If it cannot be renewed, the old one is used
// until it expires.
func (b builder) token(want *corev1.ServiceAccountTokenProjection) (token, error) {
	spec := authenticationv1.TokenRequestSpec{
		ExpirationSeconds: cmp.Or(want.ExpirationSeconds, new(int64(time.Hour/time.Second))),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: b.pod.Name, UID: b.pod.UID},
	}
	if want.Audience != "" {
		spec.Audiences = []string{want.Audience}
	}
	key := fmt.Sprint(*spec.ExpirationSeconds, " ", want.Audience)
	held := b.tokens[key]
	if held != nil && time.Now().Before(held.renew) {
		return *held, nil
	}

	next := tokenRetry
	var issued *authenticationv1.TokenRequest
	err := b.requests.Within(b.ctx, requestTimeout, func(ctx context.Context) (err error) {
		accounts := b.Client.CoreV1().ServiceAccounts(b.pod.Namespace)
		issued, err = accounts.CreateToken(ctx, b.pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{Spec: spec}, metav1.CreateOptions{})
		return err
	})
	switch {
	case err == nil:
		// The lifetime is counted on the node's clock, which may differ from the API server's.
		life := time.Duration(min(*cmp.Or(issued.Spec.ExpirationSeconds, spec.ExpirationSeconds), 1<<32)) * time.Second
		held = &token{text: issued.Status.Token, expires: time.Now().Add(life).Truncate(time.Second)}
		next = min(life/5*4, oldestToken)
	case held == nil || time.Now().After(held.expires):
		delete(b.tokens, key)
		return token{}, wrap("the service account's token", err)
	}
	held.renew = time.Now().Add(next)
	b.tokens[key] = held
	time.AfterFunc(next, notifier(b.changed))
	return *held, nil
}

// notifier returns a function that signals changed. A timer can hold it without keeping a deleted pod's tokens in
// memory.
func notifier(changed chan struct{}) func() { return (&podCache{changed: changed}).signal }
