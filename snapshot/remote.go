package snapshot

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

const (
	// HibernateTag names a VM's newest snapshot.
	HibernateTag = "hibernate"
	// LatestTag is what a template without a tag means.
	LatestTag = "latest"

	// MaxName is the longest VM name. With the longest prefix it fits the 255
	// bytes that registries allow a repository.
	MaxName   = 150
	maxPrefix = 100
)

// component is one part of a repository's path, as the distribution specification has it.
var component = regexp.MustCompile(`^[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*$`)

// CheckName says why a VM of this name could not have a repository.
func CheckName(vm string) error {
	if len(vm) > MaxName || !component.MatchString(vm) {
		return fmt.Errorf("%.160q must be up to %d lower-case letters and digits, with '.', '_' or '-' between them", vm, MaxName)
	}
	return nil
}

// KeyIDs reads a key file, and returns the ID of each key in order. That of the
// line "unencrypted" is empty.
func KeyIDs(path string) (ids []string, err error) {
	ring, err := keyring.Read(path)
	for _, key := range ring {
		ids = append(ids, key.ID)
	}
	return ids, err
}

// Remote keeps the newest snapshot of each VM under the tag hibernate, in the place that its Layout gives.
type Remote struct {
	prefix   string
	layout   Layout
	tag      string
	client   *registry.Client
	keyFile  string
	requests int
	limits   repack.Limits
	caller   Caller
}

// Options may all be left out.
type Options struct {
	// Layout is RepositoryPerVM by default.
	Layout Layout
	// Insecure lists the hosts that may be reached by plain HTTP.
	Insecure []string
	// RootCAs replaces the host's.
	RootCAs *x509.CertPool
	// KeyFile turns encryption on. It is read for each call, so keys can change
	// at any time.
	KeyFile string
	// Transport, unless nil, carries every request, and RootCAs does not count.
	Transport http.RoundTripper
	// Requests is how many a transfer has under way. The default is 8.
	Requests int
}

// Caller is what differs between the users of a Remote.
type Caller struct {
	// Keychains are tried in order after Docker's configuration.
	Keychains []authn.Keychain
	// Progress is called often, from one goroutine at a time, and must not block.
	Progress func(Progress)
}

// OpenRemote checks prefix, which is host[:port][/path], and makes no call.
func OpenRemote(prefix string, o Options) (*Remote, error) {
	r := &Remote{
		prefix: strings.TrimRight(prefix, "/"), tag: HibernateTag, keyFile: o.KeyFile, limits: formatLimits, requests: cmp.Or(o.Requests, 8),
		layout: cmp.Or(o.Layout, RepositoryPerVM),
		client: registry.New(registry.Options{Insecure: o.Insecure, RootCAs: o.RootCAs, Transport: o.Transport, Trusted: true}),
	}
	if strings.Contains(prefix, "://") {
		return nil, fmt.Errorf("%q must be host[:port][/path], without a scheme", prefix)
	}
	// Otherwise guests' memory would go to Docker Hub for want of a dot.
	parts := strings.Split(r.prefix, "/")
	if !strings.ContainsAny(parts[0], ".:") && parts[0] != "localhost" {
		return nil, fmt.Errorf("%q must start with a host name that has a dot or a port", prefix)
	}
	for _, part := range parts[1:] {
		if !component.MatchString(part) || len(r.prefix) > maxPrefix {
			return nil, fmt.Errorf("%q must be up to %d bytes, and its path lower-case letters and digits with '.', '_' or '-' between them", prefix, maxPrefix)
		}
	}
	if r.layout != RepositoryPerVM && r.layout != SingleRepository {
		return nil, fmt.Errorf("the layout %q is neither %s nor %s", r.layout, RepositoryPerVM, SingleRepository)
	} else if r.layout == SingleRepository && len(parts) == 1 {
		return nil, fmt.Errorf("%q must have a path, which names the repository of the layout %s", prefix, SingleRepository)
	}
	if _, err := r.parse("vm"); err != nil {
		return nil, fmt.Errorf("%q is not host[:port][/path]: %w", prefix, err)
	}
	return r, nil
}

// For returns the same remote, on behalf of a caller.
func (r *Remote) For(c Caller) *Remote {
	other := *r
	other.caller = c
	return &other
}

// At returns the same remote, for another tag than hibernate. A name there may have slashes.
func (r *Remote) At(tag string) *Remote {
	other := *r
	other.tag = tag
	return &other
}

// Template is a snapshot below a remote's prefix that new VMs start from.
type Template struct {
	Name, Tag string
	// Digest, unless empty, counts instead of the tag.
	Digest string
}

var templateForm = regexp.MustCompile(`^([^:@]+)(?::(\w[\w.-]{0,127}))?(?:@(sha256:[0-9a-f]{64}))?$`)

// ParseTemplate reads name[:tag][@digest], which may begin with the remote's prefix. It
// also reads what Reference returns, unless that has a shortened tag.
func (r *Remote) ParseTemplate(text string) (Template, error) {
	short := strings.TrimPrefix(text, r.prefix+"/")
	if joined, whole := strings.CutPrefix(text, r.prefix+":"); whole && r.layout == SingleRepository {
		vm, tag := splitTag(joined)
		short = vm + ":" + tag
	}
	parts := templateForm.FindStringSubmatch(short)
	if parts == nil || checkPath(parts[1]) != nil {
		return Template{}, fmt.Errorf("%.200q is not name[:tag] below %s", text, r.prefix)
	}
	return Template{Name: parts[1], Tag: cmp.Or(parts[2], LatestTag), Digest: parts[3]}, nil
}

func checkPath(path string) error {
	if len(path) > MaxName {
		return CheckName(path)
	}
	for part := range strings.SplitSeq(path, "/") {
		if err := CheckName(part); err != nil {
			return err
		}
	}
	return nil
}

// access describes the given actions on the VM's repository.
func (r *Remote) access(vm, actions string) (registry.Access, error) {
	ref, err := r.parse(vm)
	if err != nil {
		return registry.Access{}, err
	}
	return registry.Access{Repository: ref.Context(), Scopes: []string{ref.Context().Scope(actions)}, Keychains: r.caller.Keychains}, nil
}

// use logs in to the VM's repository for the given actions, and for more scopes.
func (r *Remote) use(ctx context.Context, vm, actions string, do func(*registry.Session) error, more ...string) error {
	access, err := r.access(vm, actions)
	if err != nil {
		return err
	}
	access.Scopes = append(access.Scopes, more...)
	return r.client.Use(ctx, access, do)
}
