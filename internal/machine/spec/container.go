package spec

import (
	"regexp"
	"slices"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/image"
)

// ContainerName matches what Kubernetes allows as a container's name.
var ContainerName = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$`)

// Container is what the node itself needs to know of one container. The rest is in the pod config.
type Container struct {
	// Name is guest.Main for the main container.
	Name   string
	Role   guest.Role
	Image  string
	Pull   image.Pull
	Probes probe.Set
}

// Image is an image that a pod names, with its pull policy.
type Image struct {
	Reference string
	Pull      image.Pull
}

// ImageFor finds what a guest asks for on behalf of a container, if the pod names it. A guest can get no other image.
func (v VM) ImageFor(c Container, use guest.ImageUse) (_ Image, named bool) {
	candidates := v.ImageVolumes
	if !use.Volume {
		candidates = []Image{{c.Image, c.Pull}}
	}
	if n := slices.IndexFunc(candidates, func(i Image) bool { return image.Redact(i.Reference) == use.Reference }); n >= 0 && use.Reference != "" {
		return candidates[n], true
	}
	return Image{}, false
}

// Containers returns all of the pod's containers, in the order in which they start.
func (v VM) Containers() []Container {
	inits := 0
	for inits < len(v.Others) && v.Others[inits].Role.Initializes() {
		inits++
	}
	main := Container{Name: guest.Main, Image: v.Image, Pull: v.Pull, Probes: v.Probes}
	return slices.Concat(v.Others[:inits], []Container{main}, v.Others[inits:])
}
