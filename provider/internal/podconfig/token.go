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

// token returns one that is bound to the pod. Until it expires, an old one outlasts a failure to replace it.
func (g gathering) token(want *corev1.ServiceAccountTokenProjection) (token, error) {
	spec := authenticationv1.TokenRequestSpec{
		ExpirationSeconds: cmp.Or(want.ExpirationSeconds, new(int64(time.Hour/time.Second))),
		BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: g.pod.Name, UID: g.pod.UID},
	}
	if want.Audience != "" {
		spec.Audiences = []string{want.Audience}
	}
	key := fmt.Sprint(*spec.ExpirationSeconds, " ", want.Audience)
	held := g.tokens[key]
	if held != nil && time.Now().Before(held.renew) {
		return *held, nil
	}

	next := tokenRetry
	var issued *authenticationv1.TokenRequest
	err := g.requests.Within(g.ctx, patience, func(ctx context.Context) (err error) {
		issued, err = g.Client.CoreV1().ServiceAccounts(g.pod.Namespace).CreateToken(ctx, g.pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{Spec: spec}, metav1.CreateOptions{})
		return err
	})
	switch {
	case err == nil:
		// Counted on the node's clock, whatever the API server's says.
		life := time.Duration(min(*cmp.Or(issued.Spec.ExpirationSeconds, spec.ExpirationSeconds), 1<<32)) * time.Second
		held, next = &token{text: issued.Status.Token, expires: time.Now().Add(life).Truncate(time.Second)}, min(life/5*4, oldestToken)
	case held == nil || time.Now().After(held.expires):
		delete(g.tokens, key)
		return token{}, missing("the service account's token", err)
	}
	held.renew, g.tokens[key] = time.Now().Add(next), held
	time.AfterFunc(next, signaller(g.changed))
	return *held, nil
}

// signaller holds on to nothing else of a pod that may be long gone.
func signaller(changed chan struct{}) func() { return (&holder{changed: changed}).signal }
