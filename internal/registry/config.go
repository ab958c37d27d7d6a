package registry

import (
	"bytes"
	"encoding/json"
	"errors"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
)

// Logins maps patterns such as *.example.com:5000/team to credentials. It is a keychain in which the
// longest matching pattern wins, as on a kubelet.
type Logins map[string]authn.AuthConfig

// ParseLogins parses Docker's config.json, or the older .dockercfg. Its error never includes the text,
// which holds passwords.
func ParseLogins(text []byte) (Logins, error) {
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	var file struct {
		Auths Logins `json:"auths"`
	}
	if json.Unmarshal(text, &file) != nil || file.Auths == nil && json.Unmarshal(text, &file.Auths) != nil {
		return nil, errors.New(`it is not a Docker configuration with "auths"`)
	}
	return file.Auths, nil
}

// Resolve implements authn.Keychain.
func (l Logins) Resolve(target authn.Resource) (authn.Authenticator, error) {
	best, auth := "", authn.Anonymous
	for written, login := range l {
		if pattern := normal(written); matches(pattern, target.String()) && (len(pattern) > len(best) || len(pattern) == len(best) && pattern > best) {
			best, auth = pattern, authn.FromConfig(login)
		}
	}
	return auth, nil
}

// normal removes the scheme and API path that `docker login` writes around a registry's name.
func normal(pattern string) string {
	pattern = strings.TrimPrefix(strings.TrimPrefix(pattern, "https://"), "http://")
	host, rest, _ := strings.Cut(pattern+"/", "/")
	if host == "docker.io" || host == "registry-1.docker.io" {
		host = name.DefaultRegistry
	}
	return strings.TrimRight(host+"/"+strings.TrimPrefix(strings.TrimPrefix(rest, "v1/"), "v2/"), "/")
}

func matches(pattern, repository string) bool {
	wantHost, wantPath, _ := strings.Cut(pattern+"/", "/")
	host, rest, _ := strings.Cut(repository+"/", "/")
	// A wildcard matches within one DNS label, and never matches the port.
	labels := strings.NewReplacer(".", "/", ":", "/:")
	fits, _ := path.Match(labels.Replace(wantHost), labels.Replace(host))
	return (fits || wantHost == host) && strings.HasPrefix(rest, wantPath)
}
