package nodestatus

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	"k8s.io/apimachinery/pkg/util/version"
	apiversion "k8s.io/apimachinery/pkg/version"

	"github.com/torpor/torpor/provider/internal/apicall"
)

// readRelease lets the Node report the control plane's own release as its kubelet's. Tools take any difference for
// skew, and would hold up the cluster's upgrade for a kubelet that does not exist.
func (r *Reporter) readRelease(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	var server apiversion.Info
	text, err := r.Client.Discovery().RESTClient().Get().AbsPath("/version").DoRaw(ctx)
	if err != nil || json.Unmarshal(text, &server) != nil {
		return
	}
	if parsed, err := version.ParseGeneric(server.GitVersion); err == nil {
		r.release.Store(parsed)
		r.Changed()
	}
}

func (r *Reporter) clusterRelease() *version.Version {
	return cmp.Or(r.release.Load(), version.MajorMinor(1, 34))
}

func (r *Reporter) kubeletVersion() string {
	return fmt.Sprintf("v%d.%d.0-torpor", r.clusterRelease().Major(), r.clusterRelease().Minor())
}

// declaredFeatures names, in sorted order, the pod fields for which a scheduler picks only nodes that name them.
// An API server from before that would warn of the list at every update.
func (r *Reporter) declaredFeatures() []string {
	if r.clusterRelease().LessThan(version.MajorMinor(1, 35)) {
		return nil
	}
	return []string{"RestartAllContainersOnContainerExits", "VolumeBindMountOptions"}
}
