package agent

import (
	"errors"
	"io"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/guest"
)

// hasImages reports whether the container has every image that its config names. The caller must hold the pod's lock.
func (c *supervisor) hasImages() bool {
	return c.config.Workload != nil && c.status.Needs == guest.ImageUse{}
}

// followConfig applies the config's limits, and asks for the next image that it names. Once all are there, it ends a run
// whose root is of another image, as a kubelet does. An init container runs to its end. The caller must hold the pod's lock.
func (c *supervisor) followConfig() {
	c.status.Needs = guest.ImageUse{}
	if closed(c.final) {
		return
	}
	if c.current != nil {
		c.current.limit(c.config.Workload.Resources)
	}
	for _, use := range c.config.Images() {
		if _, has := c.images[use]; !has {
			c.status.Needs = use
			return
		}
	}
	switch root := c.images[c.config.Root()].Origin; {
	case c.status.Started.IsZero():
		c.status.Root = root
	case c.status.Root != root:
		signal(c.replaced)
		if c.current != nil && c.role != guest.Init {
			c.current.outdated.Store(true)
			c.terminate(c.pod.config.Grace, nil)
		}
	}
}

// receiveImage unpacks an image from an archive, if the container still needs it.
func (c *supervisor) receiveImage(image guest.Image, archive io.Reader) error {
	c.receiving.Lock()
	defer c.receiving.Unlock()
	c.pod.mu.Lock()
	needed := image.Reference != "" && c.status.Needs == image.Use()
	c.pod.mu.Unlock()
	if !needed {
		return nil
	}
	// An image that the pod gave up before it was ever used only takes room.
	if err := c.removeImages(func(stored storedImage) bool { return stored.used.Equal(neverUsed) }); err != nil {
		return err
	}
	if err := storeImage(c.name, image, archive); err != nil {
		return err
	}
	c.pod.change(func() {
		c.images[image.Use()] = storedImage{image, neverUsed}
		// The pod may have begun again meanwhile, with another supervisor for these images.
		if current := c.pod.named(c.name); current != nil && current.config.Workload != nil {
			current.followConfig()
		}
	})
	return nil
}

// noteUse keeps the config's images for the run that is about to begin. The caller must hold the pod's lock.
func (c *supervisor) noteUse() {
	for _, use := range c.config.Images() {
		c.images[use] = storedImage{c.images[use].Image, time.Now()}
	}
	c.status.Root = c.images[c.config.Root()].Origin
}

// removeEarlierImages is called before each start. The main container keeps the root that it had last, and its first.
func (c *supervisor) removeEarlierImages(config guest.Container) (err error) {
	c.receiving.Lock()
	defer c.receiving.Unlock()
	kept := config.Images()
	for _, use := range kept {
		err = errors.Join(err, markUsed(c.name, use, time.Now()))
	}
	last := storedImage{used: neverUsed}
	c.pod.mu.Lock()
	for use, stored := range c.images {
		if c.name == guest.Main && !use.Volume && use.Reference != "" && use.Reference != config.FirstImage && use != config.Root() && stored.used.After(last.used) {
			last = stored
		}
	}
	c.pod.mu.Unlock()
	kept = append(kept, last.Use(), guest.ImageUse{Reference: config.FirstImage})
	return errors.Join(err, c.removeImages(func(stored storedImage) bool { return !slices.Contains(kept, stored.Use()) }))
}

// removeImages removes the images that match, except those that the config names. The caller must hold receiving.
func (c *supervisor) removeImages(matches func(storedImage) bool) (err error) {
	var unneeded []guest.ImageUse
	c.pod.mu.Lock()
	for use, stored := range c.images {
		if use.Reference != "" && matches(stored) && !slices.Contains(c.config.Images(), use) {
			unneeded = append(unneeded, use)
			delete(c.images, use)
		}
	}
	c.pod.mu.Unlock()
	for _, use := range unneeded {
		err = errors.Join(err, removeImage(c.name, use))
	}
	return err
}
