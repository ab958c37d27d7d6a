package testenv

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Model describes how a hosted registry differs from Distribution. Each model names its sources.
// Where those are silent, it takes the behaviour that is hardest on a client.
type Model struct {
	Name string
	// CreatesRepositories is false if an administrator must create each one.
	CreatesRepositories bool
	// DeletesByTag is false if a tag can be deleted only by deleting its manifest, or not at all.
	DeletesByTag bool

	// grant is the token service, which runs under the lock. Without one, the registry takes Basic authentication.
	grant func(h *Hosted, account, repository string, actions []string) ([]string, *refusal)
	// deleteAction is the action that a token must grant for a DELETE.
	deleteAction string
	// forbidden answers a valid login that lacks a right. If it is nil, the answer is 401.
	forbidden *refusal
	// basicRechallenge answers a token that does not suffice with a Basic challenge, which names no scope.
	basicRechallenge bool
	// immutable answers the change of an immutable tag. It is nil if the registry has no such tags.
	immutable *refusal
	// deletesImmutable allows an immutable tag to be deleted.
	deletesImmutable bool
	// redirectsHead sends a blob's HEAD to the object store too, and not only its GET.
	redirectsHead bool
	// patchStatus, unless zero, replaces the 202 of a PATCH.
	patchStatus int
	// smallestChunk, unless zero, is announced as the minimum size of every chunk but the last.
	smallestChunk int
	// refuse has the remaining rules, and runs under the lock.
	refuse func(h *Hosted, c call) *refusal
}

// Models lists every model.
var Models = []Model{Quay, ECR, GHCR, Harbor, ArtifactRegistry}

// HasImmutableTags reports whether Hosted.SetImmutable has an effect with this model.
func (m Model) HasImmutableTags() bool { return m.immutable != nil }

// grantToOwner gives the owner every action that it asks for, and other accounts none.
func grantToOwner(_ *Hosted, account, _ string, actions []string) ([]string, *refusal) {
	if account != Owner {
		return nil, nil
	}
	return actions, nil
}

// checkMediaTypes refuses anything but an OCI manifest whose config and layers have media types that match form.
func checkMediaTypes(c call, form *regexp.Regexp) *refusal {
	var manifest v1.Manifest
	if json.Unmarshal(c.body, &manifest) != nil || manifest.Layers == nil || types.MediaType(c.Header.Get("Content-Type")) != manifest.MediaType {
		return &refusal{http.StatusBadRequest, "MANIFEST_INVALID", "the manifest does not match its schema or its content type"}
	}
	for _, descriptor := range append(manifest.Layers, manifest.Config) {
		if !form.MatchString(string(descriptor.MediaType)) {
			return &refusal{http.StatusBadRequest, "MANIFEST_INVALID", fmt.Sprintf("the media type %q is not allowed", descriptor.MediaType)}
		}
	}
	return nil
}

// plainMediaType matches a media type without parameters.
var plainMediaType = regexp.MustCompile(`^\w+/[\w.+-]+$`)

// Quay follows its source as of August 2026: endpoints/v2/v2auth.py, manifest.py, blob.py and
// errors.py, data/model/oci/manifest.py, and image/oci. The owner is a robot account in a
// team with the role creator.
var Quay = Model{
	Name: "Quay", CreatesRepositories: true, DeletesByTag: true, deleteAction: "push",
	immutable: &refusal{http.StatusConflict, "TAG_IMMUTABLE", "tag is immutable and cannot be overwritten"},
	grant: func(h *Hosted, account, repository string, actions []string) ([]string, *refusal) {
		if slices.ContainsFunc(actions, func(action string) bool { return action != "pull" && action != "push" && action != "*" }) {
			return nil, &refusal{http.StatusBadRequest, "INVALID_REQUEST", "Unable to decode repository and actions"}
		}
		switch {
		case account != Owner:
			return nil, nil
		case slices.Contains(actions, "push"):
			// It is the request for a token that creates a repository, and the right to write includes reading.
			h.create(repository)
			return []string{"push", "pull"}, nil
		case h.repositories[repository] == nil:
			return nil, nil
		}
		return []string{"pull"}, nil
	},
	refuse: func(h *Hosted, c call) *refusal {
		_, onceTagged := h.repositories[c.repository][c.target]
		switch {
		case c.is(http.MethodPut, "manifests"):
			return checkMediaTypes(c, plainMediaType)
		case c.kind != "manifests" || h.tagged(c):
			return nil
		case onceTagged && c.reads():
			return &refusal{http.StatusNotFound, "TAG_EXPIRED", "Tag was deleted or has expired. To pull, revive via time machine"}
		}
		// A manifest without a tag cannot be had by its digest either.
		return &refusal{http.StatusNotFound, "MANIFEST_UNKNOWN", "manifest unknown"}
	},
}

// ECR follows Amazon's documentation, the answers that its users quote, and issues 1229, 2306 and 2831 of
// aws/containers-roadmap. Reports differ on deleting by tag, so that gets the bare 404 which
// every DELETE once got.
var ECR = Model{
	Name: "ECR", patchStatus: http.StatusCreated, deletesImmutable: true, smallestChunk: 10 << 20,
	forbidden: &refusal{http.StatusForbidden, "DENIED", "User is not authorized to perform this action"},
	immutable: &refusal{http.StatusBadRequest, "TAG_INVALID", "The image tag already exists and cannot be overwritten because the repository is immutable."},
	refuse: func(h *Hosted, c call) *refusal {
		var first int
		_, _ = fmt.Sscanf(c.Header.Get("Content-Range"), "%d-", &first) // first stays zero without that header.
		switch {
		case c.repository != "" && h.repositories[c.repository] == nil:
			return &refusal{http.StatusNotFound, "NAME_UNKNOWN", fmt.Sprintf("The repository with name '%s' does not exist in the registry", c.repository)}
		case c.is(http.MethodDelete, "manifests") && !c.byDigest():
			return &refusal{http.StatusNotFound, "", "404 page not found"}
		case c.is(http.MethodPatch, "blobs/uploads") && first < (h.patches[c.target]-1)*h.model.smallestChunk:
			return &refusal{http.StatusBadRequest, "BLOB_UPLOAD_INVALID", "only the last part of a layer may be smaller than the minimum"}
		case c.is(http.MethodPut, "manifests"):
			return checkMediaTypes(c, plainMediaType)
		}
		return nil
	},
}

// GHCR follows GitHub's documentation, and the answers that are quoted at
// github.com/oras-project/rust-oci-client/issues/35 and github.com/fluxcd/pkg/pull/328.
var GHCR = Model{
	Name: "GHCR", CreatesRepositories: true, grant: grantToOwner, deleteAction: "push",
	forbidden: &refusal{http.StatusForbidden, "DENIED", "permission_denied"},
	refuse: func(_ *Hosted, c call) *refusal {
		switch {
		case c.Method == http.MethodDelete:
			return &refusal{http.StatusMethodNotAllowed, "UNSUPPORTED", "The operation is unsupported."}
		case c.Header.Get("Content-Range") != "" && len(c.body) > 4<<20:
			return &refusal{http.StatusRequestedRangeNotSatisfiable, "REQUESTED_RANGE_NOT_SATISFIABLE", "the request body exceeds the limit of 4.00MiB"}
		}
		return nil
	},
}

// Harbor follows its source as of August 2026: server/registry/manifest.go, the middlewares v2auth
// and immutable, and core/service/token/creator.go. Its Distribution keeps blobs in S3.
var Harbor = Model{
	Name: "Harbor", CreatesRepositories: true, deleteAction: "delete", basicRechallenge: true, redirectsHead: true,
	immutable: &refusal{http.StatusPreconditionFailed, "PRECONDITION", "Failed to process request due to the tag being configured as immutable."},
	grant: func(h *Hosted, account, repository string, _ []string) ([]string, *refusal) {
		// A token has all of the account's rights in the project, whichever were asked for.
		return grantToOwner(h, account, repository, []string{"pull", "push", "delete"})
	},
	refuse: func(h *Hosted, c call) *refusal {
		switch {
		case c.is(http.MethodDelete, "manifests") && !c.byDigest():
			return &refusal{http.StatusBadRequest, "UNSUPPORTED", "unsupported digest " + c.target}
		case c.kind == "manifests" && c.reads() && !c.byDigest() && !h.tagged(c), c.kind == "tags" && h.repositories[c.repository] == nil:
			return &refusal{http.StatusNotFound, "NOT_FOUND", "artifact not found"}
		}
		return nil
	},
}

// ArtifactRegistry follows Google's pages on the Docker API and on troubleshooting, and
// github.com/opencontainers/distribution-spec/issues/102. What Google calls a repository is the
// first two parts of a path, which must exist. A push creates what is below it.
var ArtifactRegistry = Model{
	Name: "ArtifactRegistry", CreatesRepositories: true, DeletesByTag: true, grant: grantToOwner, deleteAction: "push",
	forbidden: &refusal{http.StatusForbidden, "DENIED", "Permission denied on resource (or it may not exist)"},
	immutable: &refusal{http.StatusBadRequest, "MANIFEST_INVALID", "cannot update tag. The repository has enabled tag immutability"},
	refuse: func(h *Hosted, c call) *refusal {
		switch {
		case c.repository != "" && strings.Count(c.repository, "/") < 2:
			return &refusal{http.StatusBadRequest, "NAME_INVALID", "a path is PROJECT/REPOSITORY/IMAGE"}
		case c.is(http.MethodPatch, "blobs/uploads") && h.patches[c.target] > 1:
			return &refusal{http.StatusMethodNotAllowed, "", "chunked uploads are not supported"}
		case c.is(http.MethodDelete, "manifests") && c.byDigest() && h.tagged(c):
			return &refusal{http.StatusBadRequest, "GOOGLE_MANIFEST_DANGLING_TAG", "Manifest is still referenced by one or more tags"}
		}
		return nil
	},
}
