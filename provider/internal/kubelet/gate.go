package kubelet

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
)

// The cluster's answers hold as long as on a kubelet.
const (
	userHolds    = 2 * time.Minute
	leaveHolds   = 5 * time.Minute
	refusalHolds = 30 * time.Second
	maxAnswers   = 4096

	maxToken = 16 << 10
	// These keep strangers from spending the node's share of the API server, and one of
	// them from spending everyone's.
	reviewsPerSecond, reviewsPerSource = 20, 2
	reviewBurst                        = 50
	// refetch is how soon the client authorities are asked for after a failure.
	refetch = 5 * time.Second
)

var errStranger = errors.New("unauthorized")

// right is what a route needs on the Node. Leave for the narrow subresource, if there is one, will do too.
type right struct{ verb, subresource, narrow string }

// gate asks the cluster who a caller is, and what they may do.
type gate struct {
	*Server
	users, leaves, sources *cache.LRUExpireCache
	reviews                *rate.Limiter

	mu          sync.Mutex
	authorities *x509.CertPool
	problem     error
	due         time.Time
}

func newGate(s *Server) *gate {
	return &gate{
		Server: s, users: cache.NewLRUExpireCache(maxAnswers), leaves: cache.NewLRUExpireCache(maxAnswers),
		sources: cache.NewLRUExpireCache(maxAnswers), reviews: rate.NewLimiter(reviewsPerSecond, 4*reviewBurst),
	}
}

func (g *gate) guard(need right, next http.Handler) http.Handler {
	if g.Open {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), setupLimit)
		defer cancel()
		user, err := g.authenticate(ctx, r)
		allowed := false
		for _, subresource := range []string{need.subresource, need.narrow} {
			if err == nil && !allowed && subresource != "" {
				allowed, err = g.authorize(ctx, user, need.verb, subresource)
			}
		}
		switch {
		case errors.Is(err, errStranger):
			http.Error(w, "Unauthorized", http.StatusUnauthorized)
		case err != nil:
			g.Log.Debug("cannot check a caller", "error", err)
			http.Error(w, "the node cannot ask the cluster about this caller; try again", http.StatusServiceUnavailable)
		case !allowed:
			http.Error(w, fmt.Sprintf("Forbidden (user=%q, verb=%s, resource=nodes, subresource=%s)", user.Username, need.verb, need.subresource), http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

func (g *gate) authenticate(ctx context.Context, r *http.Request) (user authenticationv1.UserInfo, err error) {
	err = errStranger
	if chain := r.TLS.PeerCertificates; len(chain) > 0 {
		user, err = g.byCertificate(ctx, chain)
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if token = strings.TrimSpace(token); err != nil && strings.EqualFold(scheme, "Bearer") && token != "" && len(token) <= maxToken {
		return g.byToken(ctx, token, r.RemoteAddr)
	}
	return user, err
}

func (g *gate) byCertificate(ctx context.Context, chain []*x509.Certificate) (user authenticationv1.UserInfo, err error) {
	options := x509.VerifyOptions{Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	if options.Roots, err = g.clientCAs(ctx); err != nil {
		return user, err
	}
	for _, between := range chain[1:] {
		options.Intermediates.AddCert(between)
	}
	subject := chain[0].Subject
	if _, err := chain[0].Verify(options); err != nil || subject.CommonName == "" {
		return user, errStranger
	}
	return authenticationv1.UserInfo{Username: subject.CommonName, Groups: slices.Concat(subject.Organization, []string{"system:authenticated"})}, nil
}

// clientCAs is never nil without an error, since that would mean the host's own.
func (g *gate) clientCAs(ctx context.Context) (*x509.CertPool, error) {
	if g.ClientCAs != nil {
		return g.ClientCAs, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Now().After(g.due) {
		// Not for this caller alone, so it must not end with them.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), refetch)
		defer cancel()
		published, err := g.Client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, "extension-apiserver-authentication", metav1.GetOptions{})
		if g.problem, g.due = err, time.Now().Add(refetch); err == nil {
			g.authorities, g.due = x509.NewCertPool(), time.Now().Add(userHolds)
			g.authorities.AppendCertsFromPEM([]byte(published.Data["client-ca-file"]))
		}
	}
	if g.authorities == nil {
		return nil, g.problem
	}
	return g.authorities, nil
}

// mayReview does not wait, so that a flood leaves no queue.
func (g *gate) mayReview(remote string) bool {
	host, _, _ := net.SplitHostPort(remote)
	own, has := g.sources.Get(host)
	if !has {
		own = rate.NewLimiter(reviewsPerSource, reviewBurst)
	}
	g.sources.Add(host, own, userHolds)
	return own.(*rate.Limiter).Allow() && g.reviews.Allow()
}

func (g *gate) byToken(ctx context.Context, token, remote string) (authenticationv1.UserInfo, error) {
	status, err := remembered(g.users, token, func() (authenticationv1.TokenReviewStatus, time.Duration, error) {
		review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
		err := errors.New("too many new tokens")
		if g.mayReview(remote) {
			review, err = g.Client.AuthenticationV1().TokenReviews().Create(ctx, review, metav1.CreateOptions{})
		}
		if err != nil {
			return authenticationv1.TokenReviewStatus{}, 0, err
		} else if !review.Status.Authenticated {
			return review.Status, refusalHolds, nil
		}
		return review.Status, userHolds, nil
	})
	if err == nil && !status.Authenticated {
		err = errStranger
	}
	return status.User, err
}

func (g *gate) authorize(ctx context.Context, user authenticationv1.UserInfo, verb, subresource string) (bool, error) {
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: g.Node},
	}
	for key, values := range user.Extra {
		spec.Extra[key] = authorizationv1.ExtraValue(values)
	}
	question, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	return remembered(g.leaves, string(question), func() (bool, time.Duration, error) {
		review, err := g.Client.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
		if err != nil || !review.Status.Allowed {
			return false, refusalHolds, err
		}
		return true, leaveHolds, nil
	})
}

// remembered keeps an answer for as long as ask says, under a hash of its question.
func remembered[T bool | authenticationv1.TokenReviewStatus](answers *cache.LRUExpireCache, question string, ask func() (T, time.Duration, error)) (T, error) {
	key := sha256.Sum256([]byte(question))
	if known, has := answers.Get(key); has {
		return known.(T), nil
	}
	answer, holds, err := ask()
	if err == nil {
		answers.Add(key, answer, holds)
	}
	return answer, err
}
