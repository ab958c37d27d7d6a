package volumes

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const driverName, driverNode = "hostpath.csi.k8s.io", "lab"

// driver is the real csi-driver-host-path. One process serves both nodes, so that its volumes can move. The tests take
// the part of its sidecars: the registrar, the provisioner, the attacher and the resizer.
type driver struct {
	registration.UnimplementedRegistrationServer
	*rig.Rig
	dir        string
	controller csi.ControllerClient
}

func (d *driver) socket() string { return filepath.Join(d.dir, "csi.sock") }

func startDriver(r *rig.Rig) *driver {
	program := os.Getenv("TORPOR_TEST_CSI_DRIVER")
	if program == "" {
		testenv.Without(r, testenv.CSIDriver, "missing: csi-driver-host-path's hostpathplugin, which TORPOR_TEST_CSI_DRIVER names")
	}
	needLoopDevices(r)
	d := &driver{Rig: r, dir: r.ScratchDir()}
	r.StartDaemon(nil, program, "-endpoint=unix://"+d.socket(), "-statedir="+d.dir, "-drivername="+driverName, "-nodeid="+driverNode, "-enable-attach", "-v=5")
	conn := testenv.Value(grpc.NewClient("unix://"+d.socket(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true))))(r)
	d.controller = csi.NewControllerClient(conn)
	r.Apply(`{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: ` + driverName + `}, spec: {attachRequired: true, podInfoOnMount: true}}`)

	ctx, cancel := context.WithCancel(r.Ctx)
	registrar := grpc.NewServer()
	registration.RegisterRegistrationServer(registrar, d)
	var sidecars sync.WaitGroup
	r.Cleanup(func() {
		cancel()
		registrar.Stop()
		sidecars.Wait()
		_ = conn.Close()
	})
	sidecars.Go(func() { d.attach(ctx) })
	for _, node := range rig.Nodes {
		dir := filepath.Join(r.Lab.KubeletDir(node), "plugins_registry")
		testenv.Must(r, os.MkdirAll(dir, 0o700))
		listener := testenv.Value(new(net.ListenConfig).Listen(ctx, "unix", filepath.Join(dir, "hostpath.sock")))(r)
		sidecars.Go(func() { _ = registrar.Serve(listener) })
		testenv.Eventually(r, func() error {
			return rig.Same("the drivers of "+node, r.Kubectl("", "get", "csinode", node, "--output=jsonpath={.spec.drivers[*].nodeID}").Stdout, driverNode)
		})
	}
	return d
}

func (d *driver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: driverName, Endpoint: d.socket(), SupportedVersions: []string{"1.0.0"}}, nil
}

func (*driver) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func capability(block bool) *csi.VolumeCapability {
	c := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
	}
	if block {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return c
}

// attach follows the cluster's VolumeAttachments until ctx ends. Whatever fails is tried again.
func (d *driver) attach(ctx context.Context) {
	api := d.Client.StorageV1().VolumeAttachments()
	follow := func(a *storagev1.VolumeAttachment) error {
		volume, err := d.Client.CoreV1().PersistentVolumes().Get(ctx, *a.Spec.Source.PersistentVolumeName, metav1.GetOptions{})
		switch {
		case err != nil:
		case a.DeletionTimestamp != nil:
			_, err = d.controller.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{VolumeId: volume.Spec.CSI.VolumeHandle, NodeId: driverNode})
			if err != nil {
				d.Errorf("the cluster detaches a volume that the node has not let go of: %v", err)
			}
			a.Finalizers = nil
			_, err = api.Update(ctx, a, metav1.UpdateOptions{})
		case a.Finalizers == nil:
			a.Finalizers = []string{"example.com/attacher"}
			_, err = api.Update(ctx, a, metav1.UpdateOptions{})
		case !a.Status.Attached:
			_, err = d.controller.ControllerPublishVolume(ctx, &csi.ControllerPublishVolumeRequest{VolumeId: volume.Spec.CSI.VolumeHandle, NodeId: driverNode, VolumeCapability: capability(true)})
			if a.Status.Attached = err == nil; a.Status.Attached {
				_, err = api.UpdateStatus(ctx, a, metav1.UpdateOptions{})
			}
		}
		return err
	}
	for ; ctx.Err() == nil; wait.For(ctx, 200*time.Millisecond) {
		if list, err := api.List(ctx, metav1.ListOptions{}); err == nil {
			for n := range list.Items {
				_ = follow(&list.Items[n])
			}
		}
	}
}

// provision makes a volume, with a PersistentVolume and a class of its name. A volume in the mode Block has a loop device.
func (d *driver) provision(name string, bytes int64, mode string) (id string, disk loop) {
	id = testenv.Value(d.controller.CreateVolume(d.Ctx, &csi.CreateVolumeRequest{
		Name: name, CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}, VolumeCapabilities: []*csi.VolumeCapability{capability(mode == "Block")},
	}))(d).GetVolume().GetVolumeId()
	d.Cleanup(func() { testenv.Value(d.controller.DeleteVolume(d.Ctx, &csi.DeleteVolumeRequest{VolumeId: id}))(d) })
	createVolume(d.Rig, name, fmt.Sprint(bytes/rig.MiB, "Mi"), fmt.Sprintf("volumeMode: %s, csi: {driver: %s, volumeHandle: %q}", mode, driverName, id))
	d.Cleanup(d.awaitDetached)
	disk = loop{Rig: d.Rig, file: filepath.Join(d.dir, id)}
	disk.device = strings.TrimSpace(d.Run("losetup", "--list", "--noheadings", "--output=NAME", "--associated", disk.file))
	return id, disk
}

// expand does what the resizer does. The driver only notes the new size, so it also grows the device.
func (d *driver) expand(name, id string, disk loop, bytes int64) {
	testenv.Value(d.controller.ControllerExpandVolume(d.Ctx, &csi.ControllerExpandVolumeRequest{VolumeId: id, CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}}))(d)
	disk.grow(bytes)
	setCapacity(d.Rig, name, fmt.Sprint(bytes/rig.MiB, "Mi"))
	d.MustKubectl("patch", "pvc", d.MustKubectl("get", "pv", name, "--output=jsonpath={.spec.claimRef.name}"), "--subresource=status",
		"--patch", `{"status": {"conditions": [{"type": "FileSystemResizePending", "status": "True"}]}}`)
}

// awaitDetached waits until neither the cluster nor a node has anything left of any volume's use.
func (d *driver) awaitDetached() {
	d.Helper()
	testenv.Eventually(d, func() error {
		left := testenv.Value(filepath.Glob(filepath.Join(d.Lab.KubeletDir("node-*"), "plugins/torpor.vm/*/*")))(d)
		return errors.Join(
			rig.Same("the published volumes", fmt.Sprint(left), "[]"),
			rig.Same("the attachments", d.MustKubectl("get", "volumeattachments", "--output=name"), ""),
			rig.Same("the volumes in use", d.MustKubectl("get", "nodes", "--output=jsonpath={.items[*].status.volumesInUse}"), ""))
	})
}

func TestCSIVolumesAreCleanedUpAfterACrashAndRefusedAsDirectories(t *testing.T) {
	r := rig.New(t)
	d := startDriver(r)
	_, disk := d.provision("csi-raw", 32*rig.MiB, "Block")
	d.provision("csi-directory", 32*rig.MiB, "Filesystem")

	refused := r.Create("directory", "node-1", r.CreateClaim("directory", "32Mi", "storageClassName: csi-directory").At("/data"))
	refused.Await("failed", "use the storage class torpor")
	refused.Remove()

	g := r.Create("crashing", "node-2", rig.Hasty, r.CreateClaim("raw", "32Mi", "{storageClassName: csi-raw, volumeMode: Block}").DeviceAt("/dev/raw"))
	g.Await("ready", "")
	g.Sh("printf marked | dd of=/dev/raw conv=fsync")
	r.Run("torpor-lab", "node", "kill", "node-2")
	r.Run("torpor-lab", "kill-vm", "default/crashing")
	g.Delete()
	r.Run("torpor-lab", "node", "start", "node-2")
	g.AwaitGone()
	d.awaitDetached()
	testenv.Must(t, rig.Same("the data", r.Run("head", "--bytes=6", disk.file), "marked"))
}
