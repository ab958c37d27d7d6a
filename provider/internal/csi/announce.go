package csi

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/provider/internal/apicall"
)

// announce has the CSINode list exactly the given plugins, and gives the Node the labels of their topologies.
func (p *Plugins) announce(ctx context.Context, plugins map[string]plugin) error {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	var drivers []storagev1.CSINodeDriver
	labels := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(plugins)) {
		info := plugins[name].node
		segments := info.GetAccessibleTopology().GetSegments()
		maps.Copy(labels, segments)
		driver := storagev1.CSINodeDriver{Name: name, NodeID: info.GetNodeId(), TopologyKeys: slices.Sorted(maps.Keys(segments))}
		if most := info.GetMaxVolumesPerNode(); most > 0 {
			driver.Allocatable = &storagev1.VolumeNodeResources{Count: new(int32(min(most, math.MaxInt32)))}
		}
		drivers = append(drivers, driver)
	}

	api := p.Client.StorageV1().CSINodes()
	stored, err := api.Get(ctx, p.Node, metav1.GetOptions{})
	absent := apicall.IsAbsent(err)
	switch {
	case err != nil && !absent:
		return err
	case len(drivers) == 0 && (absent || len(stored.Spec.Drivers) == 0):
		return nil
	}
	text, _ := json.Marshal(labels) // Plain values always encode.
	node, err := p.Client.CoreV1().Nodes().Patch(ctx, p.Node, types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"labels": %s}}`, text), metav1.PatchOptions{}, "status")
	if err != nil {
		return err
	}
	if !absent {
		if equality.Semantic.DeepEqual(stored.Spec.Drivers, drivers) && len(stored.OwnerReferences) == 1 && stored.OwnerReferences[0].UID == node.UID {
			return nil
		}
		// An entry cannot be edited.
		if err := api.Delete(ctx, p.Node, metav1.DeleteOptions{}); err != nil {
			return err
		}
	}
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
	_, err = api.Create(ctx, &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: p.Node, OwnerReferences: []metav1.OwnerReference{owner}},
		Spec:       storagev1.CSINodeSpec{Drivers: drivers},
	}, metav1.CreateOptions{})
	return err
}
