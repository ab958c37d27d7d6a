package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	// challengeLifetime is how long a registry's answer to a ping is reused.
	challengeLifetime = time.Hour
	// A token without a stated lifetime lasts defaultTokenSeconds, as the specification says. No token
	// is cached for longer than maxTokenSeconds.
	defaultTokenSeconds, maxTokenSeconds = 60, 3600
)

// ErrNotFound is a 404 without a body, which may come from a proxy as well as from the registry.
var ErrNotFound = errors.New("the answer is 404 Not Found")

// TagDigest returns the digest of a tag's manifest, using a HEAD request.
//
// It is meant for polling, and makes at most three requests: a ping, a login and the HEAD. It caches
// the first two, tries only one credential, and does not retry when throttled. After an error the
// caller should fall back to Use, which also finds the right credential for the next call.
func (c *Client) TagDigest(ctx context.Context, a Access, tag string) (v1.Hash, error) {
	login, host := c.likelyCredential(ctx, a), a.Repository.RegistryStr()
	challenge, known := c.challenges.get(host)
	if !known {
		var err error
		challenge, err = transport.Ping(ctx, a.Repository.Registry, c.polling)
		if err != nil {
			return v1.Hash{}, err
		}
		c.challenges.put(host, challenge, challengeLifetime)
		// Drop the cached token, because replacing it after a refusal would take a fourth request.
		c.tokens.drop(login.key)
	}
	digest, err := c.headAs(ctx, a, login, challenge, tag)
	if err != nil && !errors.Is(err, ErrNotFound) {
		// The registry may have changed its protocol or authentication, so ping it again next time.
		c.challenges.drop(host)
	}
	return digest, err
}

// likelyCredential returns the first credential that the repository has not denied, or else the
// anonymous one.
func (c *Client) likelyCredential(ctx context.Context, a Access) credential {
	for login, err := range c.credentials(ctx, a) {
		if _, denied := c.denials.get(login.key); err == nil && !denied {
			return login
		}
	}
	return credential{authn.Anonymous, newLoginKey(a.Repository, authn.AuthConfig{})}
}

func (c *Client) headAs(ctx context.Context, a Access, login credential, challenge *transport.Challenge, tag string) (v1.Hash, error) {
	head := func(auth authn.Authenticator) (v1.Hash, error) { return c.head(ctx, a, auth, challenge.Insecure, tag) }
	secrets, err := authn.Authorization(ctx, login.auth)
	if err != nil {
		return v1.Hash{}, err
	}
	if !isBearer(challenge) || secrets.RegistryToken != "" {
		return head(login.auth)
	}
	if token, found := c.tokens.get(login.key); found {
		if digest, err := head(token); !isDenied(err) {
			return digest, err
		}
		c.tokens.drop(login.key)
	}
	issued, err := transport.Exchange(ctx, a.Repository.Registry, login.auth, c.polling, []string{a.Repository.Scope(transport.PullScope)}, challenge)
	if err != nil {
		return v1.Hash{}, err
	}
	token := &authn.Bearer{Token: cmp.Or(issued.AccessToken, issued.Token)}
	digest, err := head(token)
	if err == nil {
		c.tokens.put(login.key, token, time.Duration(min(cmp.Or(issued.ExpiresIn, defaultTokenSeconds), maxTokenSeconds))*time.Second)
	}
	return digest, err
}

func (c *Client) head(ctx context.Context, a Access, auth authn.Authenticator, plainHTTP bool, tag string) (v1.Hash, error) {
	// With an empty challenge, the library adds the credential to requests for the registry's host,
	// and never logs in by itself.
	authorized, err := transport.FromToken(a.Repository.Registry, auth, c.polling, &transport.Challenge{}, nil)
	if err != nil {
		return v1.Hash{}, err
	}
	target := url.URL{Scheme: "https", Host: a.Repository.RegistryStr(), Path: "/v2/" + a.Repository.RepositoryStr() + "/manifests/" + tag}
	if plainHTTP {
		target.Scheme = "http"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodHead, target.String(), nil)
	if err != nil {
		return v1.Hash{}, err
	}
	request.Header.Set("Accept", string(types.OCIManifestSchema1))
	// A redirect is not followed, since that would take further requests.
	response, err := authorized.RoundTrip(request)
	if err != nil {
		return v1.Hash{}, err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return v1.Hash{}, ErrNotFound
	}
	if err := transport.CheckError(response, http.StatusOK); err != nil {
		return v1.Hash{}, err
	}
	digest, err := v1.NewHash(response.Header.Get("Docker-Content-Digest"))
	if err != nil {
		return v1.Hash{}, fmt.Errorf("the answer to HEAD %s has no digest", &target)
	}
	return digest, nil
}
