package testenv

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/registry"
)

// The accounts of a hosted registry.
const (
	// Owner may create, pull, push and delete.
	Owner = "owner"
	// Outsider can log in, and may do nothing else.
	Outsider = "outsider"

	password = "correct horse"
)

// Hosted imitates a hosted registry such as ECR. It is a proxy that applies a Model, in front of a real Distribution registry.
type Hosted struct {
	*Registry
	model        Model
	distribution http.Handler
	// objectStore is the URL of the store that downloads are redirected to.
	objectStore string

	mu        sync.Mutex
	immutable bool
	bodyLimit int
	// repositories maps each repository to its tags, and each tag to its digest. A deleted tag has an empty digest.
	repositories map[string]map[string]string
	// tokens maps each valid token to the rights that it grants, as "repository:action".
	tokens map[string][]string
	// patches counts the PATCH requests of each upload.
	patches  map[string]int
	requests []string
}

// NewHosted starts an empty hosted registry, which ends with the test.
func NewHosted(t testing.TB, model Model) *Hosted {
	t.Helper()
	h := &Hosted{model: model, repositories: map[string]map[string]string{}, tokens: map[string][]string{}, patches: map[string]int{}}
	h.Registry = newRegistry(t, func(distribution http.Handler) http.Handler {
		h.distribution = distribution
		return http.HandlerFunc(h.serve)
	})
	// A second loopback address puts the object store on a different host from the registry, and still a private one.
	listener := Value(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.2:0"))(t)
	store := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(h.serveObject)}}
	store.Start()
	t.Cleanup(store.Close)
	h.objectStore = store.URL
	return h
}

// Login returns the credentials of an account.
func (h *Hosted) Login(account string) authn.Keychain {
	return registry.Logins{h.Address: {Username: account, Password: password}}
}

// DockerConfig returns a config.json with the owner's credentials.
func (h *Hosted) DockerConfig() []byte {
	return fmt.Appendf(nil, `{"auths": {%q: {"username": %q, "password": %q}}}`, h.Address, Owner, password)
}

// Create makes an empty repository, as an administrator would.
func (h *Hosted) Create(repository string) { h.locked(func() { h.create(repository) }) }

// SetImmutable turns immutable tags on or off.
func (h *Hosted) SetImmutable(on bool) { h.locked(func() { h.immutable = on }) }

// LimitBodies answers 413 to a request with a larger body, as nginx in front of the registry would.
func (h *Hosted) LimitBodies(bytes int) { h.locked(func() { h.bodyLimit = bytes }) }

// ExpireTokens invalidates every token that has been issued.
func (h *Hosted) ExpireTokens() { h.locked(func() { clear(h.tokens) }) }

// Requests returns the method and path of each request since the last call, including logins.
func (h *Hosted) Requests() (requests []string) {
	h.locked(func() { requests, h.requests = h.requests, nil })
	return requests
}

func (h *Hosted) locked(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

func (h *Hosted) create(repository string) {
	if h.repositories[repository] == nil {
		h.repositories[repository] = map[string]string{}
	}
}

// call is a request to the distribution API.
type call struct {
	*http.Request
	body []byte
	// kind is manifests, blobs, blobs/uploads or tags, and target the tag, digest or upload that follows it.
	repository, kind, target string
}

var route = regexp.MustCompile(`^/v2/(.+?)/(manifests|blobs/uploads|blobs|tags)/([^/]*)$`)

func (c call) is(method, kind string) bool { return c.Method == method && c.kind == kind }
func (c call) reads() bool                 { return c.Method == http.MethodGet || c.Method == http.MethodHead }
func (c call) byDigest() bool              { return strings.HasPrefix(c.target, "sha256:") }
func (c call) digest() string              { return fmt.Sprintf("sha256:%x", sha256.Sum256(c.body)) }

// refusal is an error of the distribution API. Without a code, it is plain text.
type refusal struct {
	status        int
	code, message string
}

func (r *refusal) write(w http.ResponseWriter) {
	if r.code == "" {
		http.Error(w, r.message, r.status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(r.status)
	fmt.Fprintf(w, `{"errors": [{"code": %q, "message": %q}]}`, r.code, r.message)
}

func (h *Hosted) serve(w http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	if err != nil {
		return
	}
	request.Body = io.NopCloser(bytes.NewReader(body))
	c := call{Request: request, body: body}
	if parts := route.FindStringSubmatch(request.URL.Path); parts != nil {
		c.repository, c.kind, c.target = parts[1], parts[2], parts[3]
	}

	var refused *refusal
	token := ""
	h.locked(func() {
		h.requests = append(h.requests, request.Method+" "+request.URL.Path)
		if request.URL.Path == "/token" {
			token, refused = h.issueToken(request)
		} else {
			refused = h.admit(w.Header(), c)
		}
	})
	switch {
	case refused != nil:
		refused.write(w)
	case token != "":
		_ = json.NewEncoder(w).Encode(map[string]string{"token": token})
	default:
		h.forward(w, c)
	}
}

// issueToken grants those of the requested actions that the account may take. The caller holds the lock.
func (h *Hosted) issueToken(request *http.Request) (string, *refusal) {
	account, given, loggedIn := request.BasicAuth()
	if loggedIn && given != password {
		return "", &refusal{http.StatusUnauthorized, "UNAUTHORIZED", "invalid username or password"}
	}
	granted := []string{":login"}
	for _, scope := range request.URL.Query()["scope"] {
		parts := strings.Split(scope, ":")
		if len(parts) != 3 || parts[0] != "repository" {
			continue
		}
		actions, refused := h.model.grant(h, account, parts[1], strings.Split(parts[2], ","))
		if refused != nil {
			return "", refused
		}
		for _, action := range actions {
			granted = append(granted, parts[1]+":"+action)
		}
	}
	token := rand.Text()
	h.tokens[token] = granted
	return token, nil
}

// admit returns the refusal for a request that must not reach Distribution, or nil. The caller holds the lock.
func (h *Hosted) admit(header http.Header, c call) *refusal {
	if h.bodyLimit > 0 && len(c.body) > h.bodyLimit {
		return &refusal{http.StatusRequestEntityTooLarge, "", "413 Request Entity Too Large"}
	}
	action := "push"
	switch {
	case c.URL.Path == "/v2/":
		action = "login"
	case c.reads():
		action = "pull"
	case c.Method == http.MethodDelete:
		action = h.model.deleteAction
	}
	if refused := h.authorize(header, c, action); refused != nil {
		return refused
	}
	if c.is(http.MethodPatch, "blobs/uploads") {
		h.patches[c.target]++
	}
	held := h.repositories[c.repository][c.target]
	moves := c.is(http.MethodPut, "manifests") && held != "" && held != c.digest()
	if h.immutable && (moves || c.is(http.MethodDelete, "manifests") && h.tagged(c) && !h.model.deletesImmutable) {
		return h.model.immutable
	}
	return h.model.refuse(h, c)
}

func (h *Hosted) authorize(header http.Header, c call, action string) *refusal {
	unauthorized := &refusal{http.StatusUnauthorized, "UNAUTHORIZED", "access to the requested resource is not authorized"}
	if h.model.grant == nil {
		account, given, _ := c.BasicAuth()
		if given != password {
			header.Set("WWW-Authenticate", `Basic realm="hosted"`)
			return unauthorized
		} else if account != Owner {
			return h.model.forbidden
		}
		return nil
	}
	granted, valid := h.tokens[strings.TrimPrefix(c.Header.Get("Authorization"), "Bearer ")]
	switch {
	case slices.Contains(granted, c.repository+":"+action):
		return nil
	case valid && h.model.forbidden != nil:
		return h.model.forbidden
	case h.model.basicRechallenge && c.Header.Get("Authorization") != "":
		header.Set("WWW-Authenticate", `Basic realm="hosted"`)
	case c.repository == "":
		header.Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="hosted"`, c.Host))
	default:
		header.Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="hosted",scope="repository:%s:%s"`, c.Host, c.repository, action))
	}
	return unauthorized
}

// tagged reports whether the call's target is a tag, or a manifest that has one. The caller holds the lock.
func (h *Hosted) tagged(c call) bool {
	tags := h.repositories[c.repository]
	return tags[c.target] != "" || slices.Contains(slices.Collect(maps.Values(tags)), c.target)
}

// forward passes the call to Distribution, and records the changes that it makes to tags.
func (h *Hosted) forward(w http.ResponseWriter, c call) {
	answer := httptest.NewRecorder()
	h.distribution.ServeHTTP(answer, c.Request)
	succeeded := answer.Code/100 == 2
	if succeeded && c.kind == "blobs" && (c.Method == http.MethodGet || h.model.redirectsHead) {
		http.Redirect(w, c.Request, fmt.Sprintf("%s/%s?signed-for=%s", h.objectStore, c.target, c.Method), http.StatusTemporaryRedirect)
		return
	}
	h.locked(func() {
		switch {
		case !succeeded || c.kind != "manifests":
		case c.Method == http.MethodPut:
			h.create(c.repository)
			h.repositories[c.repository][c.target] = c.digest()
		case c.Method == http.MethodDelete:
			for tag, digest := range h.repositories[c.repository] {
				if tag == c.target || digest == c.target {
					h.repositories[c.repository][tag] = ""
				}
			}
		}
	})
	if succeeded && c.Method == http.MethodPatch && h.model.patchStatus != 0 {
		answer.Code = h.model.patchStatus
	}
	if c.is(http.MethodPost, "blobs/uploads") && h.model.smallestChunk > 0 {
		answer.Header().Set("OCI-Chunk-Min-Length", fmt.Sprint(h.model.smallestChunk))
	}
	maps.Copy(w.Header(), answer.Header())
	w.WriteHeader(answer.Code)
	_, _ = answer.Body.WriteTo(w)
}

// serveObject is the object store. It requires a signed URL, and like S3 refuses a request that also has other credentials.
func (h *Hosted) serveObject(w http.ResponseWriter, request *http.Request) {
	if request.URL.Query().Get("signed-for") != request.Method || request.Header.Get("Authorization") != "" {
		http.Error(w, "only the signature of the URL may authorize this request", http.StatusBadRequest)
		return
	}
	http.ServeFile(w, request, h.Blob(path.Base(request.URL.Path)))
}
