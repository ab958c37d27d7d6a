package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/keyring"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

const (
	// HibernateTag names a VM's newest snapshot.
	HibernateTag = "hibernate"
	// LatestTag is the tag of a template that is named without one.
	LatestTag = "latest"

	// MaxName is the length limit of a VM name. Together with the longest prefix, it fits the 255
	// bytes that registries allow for a repository.
	MaxName   = 150
	maxPrefix = 100
)

// component matches one part of a repository's path, as the OCI distribution specification defines it.
var component = regexp.MustCompile(`^[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*$`)

// CheckName returns an error if a VM name is not valid as part of a repository's path.
func CheckName(vm string) error {
	if len(vm) > MaxName || !component.MatchString(vm) {
		return fmt.Errorf("%.160q must be up to %d lower-case letters and digits, with '.', '_' or '-' between them", vm, MaxName)
	}
	return nil
}

// ErrNoKey is what Options.Keys returns while the caller has been given no key. Nothing is pushed then, and only
// unencrypted snapshots open.
var ErrNoKey = errors.New("there is no key for snapshots")

// KeyIDs returns the ID of each key in the text of a key file, in order. The line "unencrypted" has the empty ID.
func KeyIDs(text string) (ids []string, err error) {
	ring, err := keyring.Parse(text)
	for _, key := range ring {
		ids = append(ids, key.ID)
	}
	return ids, err
}

// Remote stores snapshots in a registry. The newest snapshot of each VM has the tag hibernate, in the
// repository that the Layout determines.
type Remote struct {
	prefix   string
	layout   Layout
	tag      string
	client   *registry.Client
	keys     func(context.Context) (string, error)
	requests int
	limits   repack.Limits
	caller   Caller
	// settings is the part of an Access that is the same for all callers.
	settings Access
}

// Options configure a Remote. All of them are optional.
type Options struct {
	// Layout is RepositoryPerVM by default.
	Layout Layout
	// Insecure lists the hosts that may be reached by plain HTTP.
	Insecure []string
	// ExtraCAs has certificate authorities in PEM form, which are trusted beside the host's.
	ExtraCAs string
	// Keys turns encryption on. It returns the text of a key file for each transfer, so keys can change at any time.
	Keys func(context.Context) (string, error)
	// Transport, if set, carries every request, and ExtraCAs is then ignored.
	Transport http.RoundTripper
	// Requests is how many requests a transfer makes in parallel. The default is 8.
	Requests int

	stall time.Duration
}

// Caller holds the settings that differ between users of one Remote.
type Caller struct {
	// Keychains are tried in order after Docker's configuration.
	Keychains []authn.Keychain
	// Progress is called often, from one goroutine at a time, and must not block.
	Progress func(Progress)
	// Bases returns the node's files that a snapshot is likely to have pages of. It may be nil.
	Bases func(Snapshot) []Base
}

// OpenRemote returns a Remote for prefix, which is host[:port][/path]. It validates the prefix but
// does not contact the registry.
func OpenRemote(prefix string, o Options) (*Remote, error) {
	r := &Remote{
		prefix: strings.TrimRight(prefix, "/"), tag: HibernateTag, keys: o.Keys, limits: formatLimits, requests: cmp.Or(o.Requests, 8),
		layout: cmp.Or(o.Layout, RepositoryPerVM),
		client: registry.New(registry.Options{Insecure: o.Insecure, ExtraCAs: o.ExtraCAs, Stall: o.stall, Transport: o.Transport, Trusted: true}),
	}
	r.settings = Access{Prefix: r.prefix, Layout: r.layout, Insecure: o.Insecure, ExtraCAs: o.ExtraCAs, Requests: r.requests}
	if strings.Contains(prefix, "://") {
		return nil, fmt.Errorf("%q must be host[:port][/path], without a scheme", prefix)
	}
	// A first part without a dot or a port would be taken as a Docker Hub name, and guests' memory
	// would be pushed there.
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

func (r *Remote) keyring(ctx context.Context) (keyring.Ring, error) {
	if r.keys == nil {
		return keyring.Ring{{}}, nil
	}
	text, err := r.keys(ctx)
	if err != nil {
		return nil, err
	}
	return keyring.Parse(text)
}

// readingKeys is like keyring, but without any key it still opens what is not encrypted.
func (r *Remote) readingKeys(ctx context.Context) (keyring.Ring, error) {
	ring, err := r.keyring(ctx)
	if errors.Is(err, ErrNoKey) {
		return keyring.Ring{{}}, nil
	}
	return ring, err
}

// Host returns the registry's host[:port].
func (r *Remote) Host() string {
	host, _, _ := strings.Cut(r.prefix, "/")
	return host
}

// For returns a copy of the remote that acts for the given caller.
func (r *Remote) For(c Caller) *Remote {
	other := *r
	other.caller = c
	return &other
}

// With returns a copy of the remote whose caller has the given functions.
func (r *Remote) With(progress func(Progress), bases func(Snapshot) []Base) *Remote {
	return r.For(Caller{Keychains: r.caller.Keychains, Progress: progress, Bases: bases})
}

// At returns a copy of the remote that uses another tag than hibernate. Names may then have slashes.
func (r *Remote) At(tag string) *Remote {
	other := *r
	other.tag = tag
	return &other
}

// Template is a snapshot below a remote's prefix that new VMs start from.
type Template struct {
	Name, Tag string
	// Digest, if set, takes precedence over Tag.
	Digest string
}

var templateForm = regexp.MustCompile(`^([^:@]+)(?::(\w[\w.-]{0,127}))?(?:@(sha256:[0-9a-f]{64}))?$`)

// ParseTemplate parses name[:tag][@digest], which may begin with the remote's prefix. It also accepts
// the result of Reference, unless its tag was shortened.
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
