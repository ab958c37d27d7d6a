package volumes

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lab/tools"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	postgresImage    = rig.Registry + "/lab/postgres"
	postgresPrograms = "/usr/lib/postgresql/15/bin"
	// The directory gets its name last, so that a database is never half made.
	postgresCommand = `set -e
if [ ! -e /data/db ]; then
  rm -rf /data/new; initdb --data-checksums --auth=trust --no-locale /data/new
  echo 'host all all all trust' >>/data/new/pg_hba.conf; mv /data/new /data/db
fi
chmod 700 /data/db
exec postgres -D /data/db -h '*' -k /tmp -c shared_buffers=16MB`
	postgresSet = `{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {selector: {matchLabels: {app: db}},
  template: {metadata: {labels: {app: db}}, spec: {runtimeClassName: torpor, securityContext: {fsGroup: 2000}, terminationGracePeriodSeconds: 120,
    containers: [{name: postgres, image: "` + postgresImage + `:1", volumeMounts: [{name: data, mountPath: /data}],
      readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 2}, resources: {requests: {cpu: 100m}, limits: {memory: 256Mi, ephemeral-storage: 1Gi}}}]}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 256Mi}}, %s}}]}}`
)

// pushPostgres pushes two images that differ in the variable RELEASE, which is their tag.
func pushPostgres(r *rig.Rig, system tools.System) {
	for _, tag := range []string{"1", "2"} {
		r.PushSystem(postgresImage+":"+tag, system, v1.Config{
			User: "postgres", StopSignal: "SIGINT", Cmd: []string{"sh", "-c", postgresCommand}, Env: []string{"PATH=/usr/bin:/bin:" + postgresPrograms, "RELEASE=" + tag},
		})
	}
}

// writer is a client that keeps inserting rows, and knows which of them the server has committed.
type writer struct {
	*rig.Rig
	system tools.System
	// statement adds the row with the given ID, among other things.
	statement func(id int) string

	mu        sync.Mutex
	committed []string
}

func (w *writer) query(ctx context.Context, sql string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	pod, err := w.Client.CoreV1().Pods(metav1.NamespaceDefault).Get(ctx, "db-0", metav1.GetOptions{})
	if err != nil || pod.Status.PodIP == "" {
		return "", fmt.Errorf("the pod has no address: %w", err)
	}
	said, err := exec.CommandContext(ctx, "chroot", w.system.Root(), postgresPrograms+"/psql",
		"--host="+pod.Status.PodIP, "--username=postgres", "--tuples-only", "--no-align", "--command="+sql).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, said)
	}
	return string(said), nil
}

func (w *writer) await(sql string) (said string) {
	w.Helper()
	testenv.Eventually(w, func() (err error) {
		said, err = w.query(w.Ctx, sql)
		return err
	})
	return said
}

func (w *writer) run(ctx context.Context) {
	for id := 0; ctx.Err() == nil; id++ {
		if _, err := w.query(ctx, w.statement(id)); err == nil {
			w.mu.Lock()
			w.committed = append(w.committed, strconv.Itoa(id))
			w.mu.Unlock()
		}
		wait.For(ctx, 100*time.Millisecond)
	}
}

// start has the writer add rows until stop is called. It also returns when the server was started.
func (w *writer) start() (started string, stop func()) {
	w.await("create table if not exists rows (id int primary key, text text)")
	started = w.await("select pg_postmaster_start_time()")
	ctx, cancel := context.WithCancel(w.Ctx)
	var writing sync.WaitGroup
	writing.Go(func() { w.run(ctx) })
	stop = func() {
		cancel()
		writing.Wait()
	}
	w.Cleanup(stop)
	w.wantEveryRow("the start")
	return started, stop
}

func (w *writer) rows() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.committed)
}

// wantEveryRow waits for some more commits, and then looks for all.
func (w *writer) wantEveryRow(after string) {
	w.Helper()
	before := len(w.rows())
	testenv.Eventually(w, func() error { return rig.Same("the client writes after "+after, len(w.rows()) >= before+3, true) })
	committed := w.rows()
	found := strings.Fields(w.await("select id from rows where text = repeat(md5(id::text), 30)"))
	if lost := slices.DeleteFunc(slices.Clone(committed), func(id string) bool { return slices.Contains(found, id) }); len(lost) > 0 {
		w.Fatalf("after %s, the rows %v are lost", after, lost)
	}
	w.Logf("after %s, all %d rows are there", after, len(committed))
}

// storage is one kind of claim.
type storage struct {
	// spec is the claim's part in YAML. grow does the storage system's part of an expansion to 512 MiB.
	spec string
	grow func()
	// path returns where the host has the volume.
	path func(node, volume string) string
}

func TestPostgresKeepsEveryRow(t *testing.T) {
	for kind, prepare := range map[string]func(*rig.Rig) storage{
		"torpor": func(r *rig.Rig) storage { return storage{"storageClassName: torpor", func() {}, r.VolumeFile} },
		"local": func(r *rig.Rig) storage {
			disk := newLoop(r, 256*rig.MiB)
			createVolume(r, "local", "256Mi", "local: {path: "+disk.device+"}")
			grow := func() {
				disk.grow(512 * rig.MiB)
				setCapacity(r, "local", "512Mi")
			}
			return storage{"storageClassName: local", grow, func(string, string) string { return disk.device }}
		},
		"csi": func(r *rig.Rig) storage {
			d := startDriver(r)
			id, disk := d.provision("csi", 256*rig.MiB, "Block")
			return storage{"storageClassName: csi, volumeMode: Block", func() { d.expand("csi", id, disk, 512*rig.MiB) }, func(string, string) string { return disk.device }}
		},
	} {
		t.Run(kind, func(t *testing.T) {
			r := rig.New(t)
			system := testenv.Workload(t, "postgres")
			pushPostgres(r, system)
			runPostgres(r, system, prepare(r))
		})
	}
}

func runPostgres(r *rig.Rig, system tools.System, on storage) {
	claim := rig.Claim{Rig: r, Name: "data-db-0"}
	r.Cleanup(claim.Remove)
	r.Apply(fmt.Sprintf(postgresSet, on.spec))
	g := r.Existing("db-0")
	g.AwaitLog("running bootstrap script ... ok")
	g.Await("ready", "")

	client := &writer{Rig: r, system: system, statement: func(id int) string { return fmt.Sprintf("insert into rows values (%d, repeat(md5('%[1]d'), 30))", id) }}
	started, stop := client.start()
	defer stop()

	g.Hibernate()
	g.Wake()
	client.wantEveryRow("a hibernation")

	from := g.Pod.Spec.NodeName
	uncordon := r.Cordon(from)
	r.KubectlWait("drain", from)
	g = g.Replacement()
	g.Await("ready", "")
	uncordon()
	client.wantEveryRow("a drain")
	if g.Pod.Spec.NodeName == from || client.await("select pg_postmaster_start_time()") != started {
		r.Error("the server has not moved with its memory")
	}

	r.MustKubectl("rollout", "restart", "statefulset/db")
	g = g.Replacement()
	client.wantEveryRow("a restart")

	r.MustKubectl("set", "image", "statefulset/db", "postgres="+postgresImage+":2")
	g = g.Replacement()
	client.wantEveryRow("a new image")
	g.Await("ready", "")
	g.WantSh("echo $RELEASE", "2")

	claim.Expand("512Mi")
	on.grow()
	claim.AwaitCapacity("512Mi")
	g.WantSh("test $(df --output=size -m /data | tail -1) -gt 400 && echo grown", "grown")
	client.wantEveryRow("an expansion")

	node := g.Pod.Spec.NodeName
	r.Run("torpor-lab", "node", "kill", node)
	client.wantEveryRow("the daemon's death")
	r.Run("torpor-lab", "node", "start", node)
	g.AwaitAgent()
	r.Run("torpor-lab", "kill-vm", "default/db-0")
	client.wantEveryRow("the hypervisor's death")

	r.MustKubectl("scale", "statefulset/db", "--replicas=0")
	g.AwaitGone()
	r.Run("e2fsck", "-f", "-n", on.path(node, claim.Volume()))
	check := r.Create("checksums", node, rig.WithImage(postgresImage+":2"), rig.Script("pg_checksums --check /data/db"), claim.At("/data"),
		r.WithSpec("restartPolicy: Never"), rig.Annotated("cocoonset.cocoonstack.io/storage", "1Gi"))
	check.Until("ended", func() bool { return check.Container().State.Terminated != nil })
	check.AwaitLog("Bad checksums:  0")
	check.Until("completed", func() bool { return check.Pod.Status.Phase == corev1.PodSucceeded })
}
