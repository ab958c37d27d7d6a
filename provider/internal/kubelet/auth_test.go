package kubelet

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/test/testenv"
)

// authRig is a kubelet API and the API server that it asks. That server knows the tokens "reader", which may
// get nodes/healthz, and "nobody", which has no rights.
type authRig struct {
	*testing.T
	routes                      http.Handler
	down                        bool
	tokenReviews, accessReviews int
}

func newAuthRig(t *testing.T) *authRig {
	r := &authRig{T: t}
	config := &rest.Config{Host: "http://127.0.0.1", Transport: r, QPS: -1}
	config.ContentType = "application/json"
	server := &Server{Node: "n", Client: testenv.Value(kubernetes.NewForConfig(config))(t), Log: slog.New(slog.DiscardHandler)}
	r.routes = testenv.Value(server.routes())(t)
	return r
}

func (r *authRig) RoundTrip(request *http.Request) (*http.Response, error) {
	if r.down {
		return nil, errors.New("the API server is down")
	}
	answer := httptest.NewRecorder()
	answer.Header().Set("Content-Type", "application/json")
	switch body := json.NewDecoder(request.Body); {
	case strings.HasSuffix(request.URL.Path, "/tokenreviews"):
		r.tokenReviews++
		var review authenticationv1.TokenReview
		testenv.Must(r, body.Decode(&review))
		review.Status.User.Username = review.Spec.Token
		review.Status.Authenticated = review.Spec.Token == "reader" || review.Spec.Token == "nobody"
		testenv.Must(r, json.NewEncoder(answer).Encode(review))
	case strings.HasSuffix(request.URL.Path, "/subjectaccessreviews"):
		r.accessReviews++
		var review authorizationv1.SubjectAccessReview
		testenv.Must(r, body.Decode(&review))
		granted := authorizationv1.ResourceAttributes{Verb: "get", Version: "v1", Resource: "nodes", Subresource: "healthz", Name: "n"}
		review.Status.Allowed = review.Spec.User == "reader" && *review.Spec.ResourceAttributes == granted
		testenv.Must(r, json.NewEncoder(answer).Encode(review))
	default:
		testenv.Must(r, json.NewEncoder(answer).Encode(corev1.ConfigMap{}))
	}
	return answer.Result(), nil
}

func (r *authRig) want(status int, token, address string, certificates ...*x509.Certificate) {
	r.Helper()
	request := httptest.NewRequestWithContext(r.Context(), http.MethodGet, "/healthz", nil)
	request.RemoteAddr = address + ":1"
	request.TLS = &tls.ConnectionState{PeerCertificates: certificates}
	request.Header.Set("Authorization", "Bearer "+token)
	answer := httptest.NewRecorder()
	r.routes.ServeHTTP(answer, request)
	if answer.Code != status {
		r.Fatalf("the token %.20q from %s gets %d, want %d", token, address, answer.Code, status)
	}
}

func TestTheClustersAnswersAreCachedForTheDocumentedTimes(t *testing.T) {
	for _, c := range []struct {
		token  string
		status int
		after  time.Duration
		// A request to /healthz is reviewed first for nodes/proxy and then for nodes/healthz.
		tokenReviews, accessReviews int
	}{
		{"reader", http.StatusOK, 29 * time.Second, 0, 0},
		{"reader", http.StatusOK, 119 * time.Second, 0, 1},
		{"reader", http.StatusOK, 121 * time.Second, 1, 1},
		{"reader", http.StatusOK, 299 * time.Second, 1, 1},
		{"reader", http.StatusOK, 301 * time.Second, 1, 2},
		{"nobody", http.StatusForbidden, 29 * time.Second, 0, 0},
		{"nobody", http.StatusForbidden, 31 * time.Second, 0, 2},
		{"unknown", http.StatusUnauthorized, 29 * time.Second, 0, 0},
		{"unknown", http.StatusUnauthorized, 31 * time.Second, 1, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newAuthRig(t)
			r.want(c.status, c.token, "127.0.0.1")
			r.tokenReviews, r.accessReviews = 0, 0
			time.Sleep(c.after)
			r.want(c.status, c.token, "127.0.0.1")
			if r.tokenReviews != c.tokenReviews || r.accessReviews != c.accessReviews {
				t.Errorf("%+v: there were %d token reviews and %d access reviews", c, r.tokenReviews, r.accessReviews)
			}
		})
	}
}

func TestAnOutageIsNotARefusal(t *testing.T) {
	text, _, err := cert.GenerateSelfSignedCertKey("someone", nil, nil)
	testenv.Must(t, err)
	untrusted := testenv.Value(cert.ParseCertsPEM(text))(t)
	synctest.Test(t, func(t *testing.T) {
		r := newAuthRig(t)
		r.want(http.StatusForbidden, "nobody", "127.0.0.1")
		time.Sleep(deniedTTL + time.Second)
		r.down = true
		r.want(http.StatusServiceUnavailable, "nobody", "127.0.0.1")
		r.want(http.StatusServiceUnavailable, "reader", "127.0.0.1")
		r.want(http.StatusServiceUnavailable, "", "127.0.0.1", untrusted...)
		r.want(http.StatusUnauthorized, "", "127.0.0.1")
		r.want(http.StatusUnauthorized, strings.Repeat("x", maxToken+1), "127.0.0.1")

		r.down = false
		r.want(http.StatusOK, "reader", "127.0.0.1")
		time.Sleep(caRetry + time.Second)
		r.want(http.StatusUnauthorized, "", "127.0.0.1", untrusted...)
		r.want(http.StatusOK, "reader", "127.0.0.1", untrusted...)
	})
}

func TestNewTokensAreLimitedForEachAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newAuthRig(t)
		r.want(http.StatusOK, "reader", "127.0.0.2")
		for n := range 50 {
			r.want(http.StatusUnauthorized, strconv.Itoa(n), "127.0.0.1")
		}
		r.want(http.StatusServiceUnavailable, "nobody", "127.0.0.1")
		r.want(http.StatusOK, "reader", "127.0.0.1")
		r.want(http.StatusForbidden, "nobody", "127.0.0.2")
		time.Sleep(time.Second / 2)
		r.want(http.StatusUnauthorized, "another", "127.0.0.1")
	})
}
