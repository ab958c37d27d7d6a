package kubelet

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/kubernetes"
)

const (
	maxToken        = 16 << 10
	maxCacheEntries = 4096

	// These limits on TokenReviews keep unauthenticated clients from using up the node's share of the API server,
	// and keep one address from using up the share of all.
	reviewsPerSecond        = 20
	reviewBurst             = 200
	addressReviewsPerSecond = 2
	addressReviewBurst      = 50

	// caRetry is how soon the client CAs are requested again after a failure.
	caRetry = 5 * time.Second
)

// tokenReviewer identifies bearer tokens with TokenReviews. It has a cache of its own, because the library's
// hides the client's address from the review, and only reviews that miss the cache count against an address.
type tokenReviewer struct {
	client kubernetes.Interface
	// users maps a token's hash to its user.Info, which is nil for an invalid token.
	users *cache.LRUExpireCache
	// addresses maps a client's address to its rate limiter.
	addresses *cache.LRUExpireCache
	total     *rate.Limiter
}

func newTokenReviewer(client kubernetes.Interface) *tokenReviewer {
	return &tokenReviewer{
		client:    client,
		users:     cache.NewLRUExpireCache(maxCacheEntries),
		addresses: cache.NewLRUExpireCache(maxCacheEntries),
		total:     rate.NewLimiter(reviewsPerSecond, reviewBurst),
	}
}

// review returns the token's user, or nil if the token is invalid. An error means that the answer is unknown.
func (t *tokenReviewer) review(ctx context.Context, token, remoteAddress string) (user.Info, error) {
	if len(token) > maxToken {
		return nil, nil
	}
	key := sha256.Sum256([]byte(token))
	if cached, ok := t.users.Get(key); ok {
		caller, _ := cached.(user.Info)
		return caller, nil
	}
	if !t.allow(remoteAddress) {
		return nil, errors.New("too many new tokens")
	}
	request := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
	review, err := t.client.AuthenticationV1().TokenReviews().Create(ctx, request, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	if !review.Status.Authenticated {
		t.users.Add(key, nil, deniedTTL)
		return nil, nil
	}
	found := review.Status.User
	caller := &user.DefaultInfo{Name: found.Username, UID: found.UID, Groups: found.Groups, Extra: map[string][]string{}}
	for name, values := range found.Extra {
		caller.Extra[name] = values
	}
	t.users.Add(key, caller, authenticatedTTL)
	return caller, nil
}

// allow reports whether the client may have another token reviewed. It never waits, so a flood builds no queue.
func (t *tokenReviewer) allow(remoteAddress string) bool {
	host, _, _ := net.SplitHostPort(remoteAddress)
	limiter, ok := t.addresses.Get(host)
	if !ok {
		limiter = rate.NewLimiter(addressReviewsPerSecond, addressReviewBurst)
	}
	t.addresses.Add(host, limiter, authenticatedTTL)
	return limiter.(*rate.Limiter).Allow() && t.total.Allow()
}

// clientCAs provides the authorities for client certificates. Unless they are configured, it polls the ConfigMap
// in which the API server publishes its own. The library would watch that, which the node's role does not allow.
type clientCAs struct {
	client     kubernetes.Interface
	configured *x509.CertPool

	mu        sync.Mutex
	published *x509.CertPool
	lastErr   error
	refreshAt time.Time
}

// get keeps returning the last authorities during an outage. It never returns a nil pool without an error,
// because crypto/x509 would then trust the host's authorities.
func (c *clientCAs) get(ctx context.Context) (*x509.CertPool, error) {
	if c.configured != nil {
		return c.configured, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().After(c.refreshAt) {
		c.refresh(ctx)
	}
	if c.published == nil {
		return nil, c.lastErr
	}
	return c.published, nil
}

func (c *clientCAs) refresh(ctx context.Context) {
	// Other requests wait for this answer too, so it must not be cancelled with the one that asked.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), caRetry)
	defer cancel()
	configMap, err := c.client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, "extension-apiserver-authentication", metav1.GetOptions{})
	c.lastErr = err
	if err != nil {
		c.refreshAt = time.Now().Add(caRetry)
		return
	}
	c.published = x509.NewCertPool()
	c.published.AppendCertsFromPEM([]byte(configMap.Data["client-ca-file"]))
	c.refreshAt = time.Now().Add(authenticatedTTL)
}
