package snapshot

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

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

// Remote keeps the newest snapshot of each VM as <prefix>/<VM name>:hibernate.
type Remote struct {
	prefix   string
	tag      string
	client   *registry.Client
	keyFile  string
	requests int
	limits   repack.Limits
	caller   Caller
}

// Options may all be left out.
type Options struct {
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
		client: registry.New(registry.Options{Insecure: o.Insecure, RootCAs: o.RootCAs, Transport: o.Transport}),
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

// ParseTemplate reads name[:tag][@digest], which may begin with the remote's prefix.
func (r *Remote) ParseTemplate(text string) (Template, error) {
	parts := templateForm.FindStringSubmatch(strings.TrimPrefix(text, r.prefix+"/"))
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

// Reference is where the named VM's snapshot is kept.
func (r *Remote) Reference(vm string) string { return r.prefix + "/" + vm + ":" + r.tag }

func (r *Remote) parse(vm string) (name.Reference, error) {
	if err := checkPath(vm); err != nil {
		return nil, err
	}
	return r.client.Parse(r.Reference(vm))
}

// use logs in to the VM's repository for the given actions, and for more scopes.
func (r *Remote) use(ctx context.Context, vm, actions string, do func(*registry.Session) error, more ...string) error {
	ref, err := r.parse(vm)
	if err != nil {
		return err
	}
	scopes := append([]string{ref.Context().Scope(actions)}, more...)
	return r.client.Use(ctx, registry.Access{Repository: ref.Context(), Scopes: scopes, Keychains: r.caller.Keychains}, do)
}

// Names lists the VM names that have a repository, with a snapshot or without.
// It needs the catalog, which many hosted registries do not serve.
func (r *Remote) Names(ctx context.Context) (names []string, err error) {
	ref, err := r.parse("vm")
	if err != nil {
		return nil, err
	}
	host, prefix := ref.Context().Registry, strings.TrimSuffix(ref.Context().RepositoryStr(), "vm")
	access := registry.Access{Repository: ref.Context(), Scopes: []string{host.Scope(transport.CatalogScope)}, Keychains: r.caller.Keychains}
	err = r.client.Use(ctx, access, func(s *registry.Session) error {
		repositories, err := remote.Catalog(ctx, host, s.Options(ctx)...)
		for _, repository := range repositories {
			if vm, ours := strings.CutPrefix(repository, prefix); ours && CheckName(vm) == nil {
				names = append(names, vm)
			}
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", r.prefix, err)
	}
	slices.Sort(names)
	return names, nil
}
