package guest

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
)

// ErrRunsAsRoot is the breach of a container's runAsNonRoot.
var ErrRunsAsRoot = errors.New("the pod has runAsNonRoot, and the command would run as root; set runAsUser")

// Origin names the image that a container's root was made from.
type Origin struct {
	Reference string `json:"reference"`
	Digest    string `json:"digest"`
}

// ImageUse names an image, and says whether a container has it as a volume or as its root.
// The zero value stands for the main container's root that is the disk itself.
type ImageUse struct {
	Reference string `json:"reference"`
	Volume    bool   `json:"volume,omitempty"`
}

// Image is what a container image says about how its command runs.
type Image struct {
	Origin
	// Volume is true if the image's files are for a volume.
	Volume bool `json:"volume,omitempty"`
	// Bytes is about how much of the disk the image's files take.
	Bytes      int64    `json:"bytes,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	Env        []string `json:"env,omitempty"`
	Dir        string   `json:"dir,omitempty"`
	User       string   `json:"user,omitempty"`
	StopSignal string   `json:"stopSignal,omitempty"`
}

// Use returns what the image is for.
func (i Image) Use() ImageUse { return ImageUse{i.Reference, i.Volume} }

// WithImage combines the pod's settings with the image's, as Kubernetes does. In the result, Args is the
// whole command line, and User includes the group.
func (w Workload) WithImage(from Image) Workload {
	switch {
	case len(w.Command) > 0:
		w.Args = slices.Concat(w.Command, w.Args)
	case len(w.Args) > 0:
		w.Args = slices.Concat(from.Entrypoint, w.Args)
	default:
		w.Args = slices.Concat(from.Entrypoint, from.Cmd)
	}
	w.User = cmp.Or(w.User, from.User)
	if w.Group != "" {
		user, _, _ := strings.Cut(w.User, ":")
		w.User = user + ":" + w.Group
	}
	w.Command, w.Group = nil, ""
	w.Env = slices.Concat(from.Env, w.Env)
	w.Dir = cmp.Or(w.Dir, from.Dir)
	w.StopSignal = cmp.Or(w.StopSignal, from.StopSignal)
	return w
}

// CheckNonRoot finds a breach of runAsNonRoot that shows without the image's list of users.
func (w Workload) CheckNonRoot() error {
	user, _, _ := strings.Cut(w.User, ":")
	if w.Security.NonRoot && (user == "" || user == "0" || user == "root") {
		return ErrRunsAsRoot
	}
	return nil
}

// SendImage gives a container an image that it needs. The function pack writes the image's files as a tar archive.
func (l *Link) SendImage(ctx context.Context, container string, image Image, pack func(io.Writer) error) error {
	s, _, err := l.call(ctx, Call{Container: container, Image: &image})
	if err != nil {
		return err
	}
	defer s.Close()
	archive := bufio.NewWriterSize(Writer{s, Data}, MaxPayload)
	// Only End tells the agent that the archive is whole.
	if err = pack(archive); err == nil {
		err = cmp.Or(archive.Flush(), s.Send(End, nil))
	}
	// An agent that has closed the stream early has said why.
	if err == nil || errors.Is(err, ErrClosed) {
		_, err = s.answer(nil)
	}
	return err
}
