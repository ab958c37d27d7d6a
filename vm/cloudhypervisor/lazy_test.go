package cloudhypervisor

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
)

// The guest keeps copying a file from its memory to its disk, and comparing both with their first sum.
const comparing = `sum() { /busybox md5sum; }; /busybox head -c 3000000 /dev/urandom >/dev/shm/noise; want=$(sum </dev/shm/noise)
/busybox cp /dev/shm/noise /noise
while [ "$(sum </dev/shm/noise)" = "$want" -a "$(/busybox dd if=/noise iflag=direct bs=1M 2>/dev/null | sum)" = "$want" ]; do
/busybox dd if=/dev/shm/noise of=/noise bs=1M conv=fsync 2>/dev/null; echo round; done; echo differs`

func TestAGuestRunsAndIsSavedThroughAPager(t *testing.T) {
	r, server := realRig(t), testenv.NewRegistry(t)
	r.spec.Balloon = true
	r.runs(comparing)
	r.boot()
	r.run()
	r.awaitRounds(1)
	files := pager.Files{Mapped: filepath.Base(r.spec.MemoryFile), Others: []string{filepath.Base(r.spec.Disks[0].Path)}}
	deviceState := testenv.Value(r.vm.Save(t.Context(), r.spec.Dir))(t)
	r.must(r.vm.Stop(t.Context()))
	testenv.Value(snapshot.Commit(r.spec.Dir, "me", []byte("{}"), slices.Concat(files.Names(), deviceState)))(t)
	remote, dir := testenv.Value(snapshot.OpenRemote(server.Address+"/vms", snapshot.Options{}))(t), filepath.Join(t.TempDir(), "pulled")
	stored := testenv.Value(remote.Push(t.Context(), "desk", r.spec.Dir, snapshot.Lineage{Writer: "me"}))(t)
	r.must(remote.PullLazily(t.Context(), "desk", stored, dir, snapshot.Lazy{Pin: "waking", Paged: files.Names()}))
	r.must(errors.Join(snapshot.Unseal(dir), os.Remove(r.spec.MemoryFile), os.Remove(r.spec.Disks[0].Path)))

	// Only the pages that the guest asks for arrive, until the second wake.
	server.Break(func(w http.ResponseWriter, request *http.Request) bool {
		return request.Header.Get("Priority") == "u=7" && testenv.Status(http.StatusServiceUnavailable)(w, request)
	})
	for _, paged := range []bool{true, false} {
		view := testenv.Value(pager.Open(t.Context(), dir, files, remote))(t)
		if view.Paged() != paged {
			t.Fatalf("a pager serves the files: %t", view.Paged())
		}
		r.spec.MemoryFile, r.spec.MemoryView, r.spec.Disks[0].Path = filepath.Join(dir, files.Mapped), view.Path(files.Mapped), view.Path(files.Others[0])
		r.keep(r.driver.Restore(t.Context(), r.spec, vm.Saved{Dir: dir, Platform: r.driver.Platform()}))
		view.Close()
		r.run()
		r.awaitRounds(2)
		testenv.Value(r.vm.Save(t.Context(), dir))(t)
		r.must(errors.Join(r.vm.Stop(t.Context()), pager.AwaitEnd(t.Context(), dir)))
		server.Break(nil)
		r.must(remote.Complete(t.Context(), dir))
	}
}
