package snapshot

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/registry"
)

// Names lists the VM names that may have a snapshot. With RepositoryPerVM it needs the registry's
// catalog, which many hosted registries do not serve.
func (r *Remote) Names(ctx context.Context) (names []string, err error) {
	access, err := r.access("vm", transport.PullScope)
	if err != nil {
		return nil, err
	}
	list := namesInCatalog
	if r.layout == SingleRepository {
		list, access.MayCreate = r.namesInTags, true
	} else {
		access.Scopes = []string{access.Repository.Registry.Scope(transport.CatalogScope)}
	}
	err = r.client.Use(ctx, access, func(s *registry.Session) (err error) {
		names, err = list(ctx, s)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", r.prefix, err)
	}
	names = slices.DeleteFunc(names, func(vm string) bool { return CheckName(vm) != nil || vm == pointersName })
	slices.Sort(names)
	return names, nil
}

// namesInCatalog lists the repositories that have the same parent as the session's repository.
func namesInCatalog(ctx context.Context, s *registry.Session) (names []string, err error) {
	own := s.Repository.RepositoryStr()
	parent := own[:strings.LastIndex(own, "/")+1]
	repositories, err := remote.Catalog(ctx, s.Repository.Registry, s.Options(ctx)...)
	for _, repository := range repositories {
		if vm, ours := strings.CutPrefix(repository, parent); ours {
			names = append(names, vm)
		}
	}
	return names, err
}

func (r *Remote) namesInTags(ctx context.Context, s *registry.Session) (names []string, err error) {
	tags, err := remote.List(s.Repository, s.Options(ctx)...)
	if registry.IsAbsent(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	for _, joined := range tags {
		vm, tag := splitTag(joined)
		if vm == "" && tag != "" && strings.HasPrefix(r.tag, tag) {
			vm, err = nameInManifest(ctx, s, s.Repository.Tag(joined))
			if err != nil {
				return nil, err
			}
		}
		if r.tagOf(vm) == joined {
			names = append(names, vm)
		}
	}
	return names, nil
}

// nameInManifest returns the VM name that a shortened tag stands for, or "" if the manifest has none.
func nameInManifest(ctx context.Context, s *registry.Session, tag name.Tag) (string, error) {
	found, err := remote.Get(tag, s.Options(ctx)...)
	if registry.IsAbsent(err) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	var manifest v1.Manifest
	// A manifest that cannot be parsed is not Torpor's, and yields no name.
	_ = json.Unmarshal(found.Manifest, &manifest)
	return manifest.Annotations[nameAnnotation], nil
}
