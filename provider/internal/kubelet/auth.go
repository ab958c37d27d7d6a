package kubelet

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/group"
	"k8s.io/apiserver/pkg/authentication/request/bearertoken"
	"k8s.io/apiserver/pkg/authentication/request/union"
	x509request "k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
)

// The node caches the cluster's answers for these times.
const (
	authenticatedTTL = 2 * time.Minute
	allowedTTL       = 5 * time.Minute
	deniedTTL        = 30 * time.Second
)

var errUnauthenticated = errors.New("unauthorized")

// permission is the right on the Node that a route needs. A right to any one of the subresources is enough.
type permission struct {
	verb         string
	subresources []string
}

func needs(verb string, subresources ...string) permission { return permission{verb, subresources} }

// auth authenticates and authorizes requests by delegating to the API server, as a kubelet does.
type auth struct {
	node       string
	clientCAs  *clientCAs
	tokens     *tokenReviewer
	authorizer authorizer.Authorizer
	log        *slog.Logger
}

func newAuth(s *Server) (*auth, error) {
	delegate, err := authorizerfactory.DelegatingAuthorizerConfig{
		SubjectAccessReviewClient: s.Client.AuthorizationV1(),
		AllowCacheTTL:             allowedTTL,
		DenyCacheTTL:              deniedTTL,
		// A failed review is not retried. The caller gets a 503 and can try again.
		WebhookRetryBackoff: &wait.Backoff{Steps: 1},
	}.New()
	if err != nil {
		return nil, fmt.Errorf("set up authorization for the kubelet API: %w", err)
	}
	return &auth{
		node:       s.Node,
		clientCAs:  &clientCAs{client: s.Client, configured: s.ClientCAs},
		tokens:     newTokenReviewer(s.Client),
		authorizer: delegate,
		log:        s.Log,
	}, nil
}

// require passes a request on to next only if its caller has the permission.
func (a *auth) require(need permission, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), setupLimit)
		defer cancel()
		allowed := false
		caller, err := a.authenticate(r.WithContext(ctx))
		if err == nil {
			allowed, err = a.authorize(ctx, caller, need)
		}
		switch {
		case errors.Is(err, errUnauthenticated):
			http.Error(w, "Unauthorized", http.StatusUnauthorized)
		case err != nil:
			a.log.Debug("cannot check a caller", "error", err)
			http.Error(w, "the node cannot ask the cluster about this caller; try again", http.StatusServiceUnavailable)
		case !allowed:
			message := fmt.Sprintf("Forbidden (user=%q, verb=%s, resource=nodes, subresource=%s)", caller.GetName(), need.verb, need.subresources[0])
			http.Error(w, message, http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// authenticate tries the client certificate and then the bearer token. It returns errUnauthenticated if they are
// missing or invalid, and another error if the cluster could not be asked.
//
// It combines the library's authenticators itself. The ready-made delegating authenticator reports an outage
// like a bad credential, and cannot limit how many tokens a client has reviewed.
func (a *auth) authenticate(r *http.Request) (user.Info, error) {
	var unavailable error
	byCertificate := x509request.NewDynamic(func() (x509.VerifyOptions, bool) {
		options := x509request.DefaultVerifyOptions()
		options.Roots, unavailable = a.clientCAs.get(r.Context())
		return options, unavailable == nil
	}, x509request.CommonNameUserConversion)
	byToken := bearertoken.New(authenticator.TokenFunc(func(ctx context.Context, token string) (*authenticator.Response, bool, error) {
		var caller user.Info
		caller, unavailable = a.tokens.review(ctx, token, r.RemoteAddr)
		return &authenticator.Response{User: caller}, caller != nil, unavailable
	}))

	// The library's error would only say why a credential is invalid, which the caller is not told.
	response, ok, _ := union.New(group.NewAuthenticatedGroupAdder(byCertificate), byToken).AuthenticateRequest(r)
	if !ok {
		return nil, cmp.Or(unavailable, errUnauthenticated)
	}
	return response.User, nil
}

func (a *auth) authorize(ctx context.Context, caller user.Info, need permission) (bool, error) {
	for _, subresource := range need.subresources {
		decision, _, err := a.authorizer.Authorize(ctx, authorizer.AttributesRecord{
			User:            caller,
			Verb:            need.verb,
			ResourceRequest: true,
			APIVersion:      "v1",
			Resource:        "nodes",
			Subresource:     subresource,
			Name:            a.node,
		})
		if err != nil {
			return false, err
		}
		if decision == authorizer.DecisionAllow {
			return true, nil
		}
	}
	return false, nil
}
