package e2e

import (
	"fmt"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// fromExample returns a pod edit that takes the containers and volumes of a Pod or a Job in deploy/examples.
func fromExample(r *rig.Rig, file string) func(*corev1.Pod) {
	var example corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(r.Example(file)), &example); err != nil {
		var job batchv1.Job
		testenv.Must(r, yaml.UnmarshalStrict([]byte(r.Example(file)), &job))
		example.Spec = job.Spec.Template.Spec
	}
	return func(pod *corev1.Pod) {
		placed := pod.Spec
		pod.Spec = *example.Spec.DeepCopy()
		pod.Spec.NodeSelector, pod.Spec.Tolerations = placed.NodeSelector, placed.Tolerations
		pod.Spec.TerminationGracePeriodSeconds = new(int64(5))
	}
}

// wantUndisturbed checks that the pod is ready, and that none of its containers has run twice.
func wantUndisturbed(g *rig.Guest) {
	g.Helper()
	g.Await("ready", "")
	for _, c := range append(g.Pod.Status.InitContainerStatuses, g.Pod.Status.ContainerStatuses...) {
		if !c.Ready || c.RestartCount != 0 || c.State.Waiting != nil {
			g.Errorf("%s has %v", g.Pod.Name, c.String())
		}
	}
}

func TestEachExampleOfSeveralContainersHibernatesSleepsMovesAndForks(t *testing.T) {
	for example, c := range map[string]struct {
		// observe returns what only the first start of the pod can have made.
		observe func(*rig.Guest) string
		last    func(*rig.Guest)
	}{
		"workspace": {observe: (*rig.Guest).Page, last: func(g *rig.Guest) {
			g.WantShIn("editor", "wc -l </project/index.html", "1")
			page := g.Page()
			g.Annotate(lab.SleepAnnotation, "1s")
			g.AwaitSleep()
			wantUndisturbed(g)
			g.WantFirstTry(page)
		}},
		"database": {observe: (*rig.Guest).Page, last: func(g *rig.Guest) {
			metrics := testenv.Value(lab.Get(g.Ctx, "http://"+g.Pod.Status.PodIP+":9100/cgi-bin/metrics"))(g)
			testenv.Must(g, rig.Same("the metrics", metrics, "store_bytes 32\n"))
		}},
		"job-with-sidecar": {
			observe: func(g *rig.Guest) string { return g.ShIn("shipper", "cut -d' ' -f22 /proc/1/stat; cat /logs/task.log") },
			last: func(g *rig.Guest) {
				g.ShIn("task", "touch /finish")
				g.AwaitColumns("0/2 Completed")
				g.Until("completed", func() bool { return g.Pod.Status.Phase == corev1.PodSucceeded })
				testenv.Must(g, rig.Same("the shipped log", g.Logs("--container=shipper"), "begun\nfinished\n"))
			},
		},
	} {
		t.Run(example, func(t *testing.T) {
			t.Parallel()
			r := rig.New(t)
			shape := fromExample(r, example+".yaml")
			g := r.Create(example, "node-1", shape)
			wantUndisturbed(g)
			first := c.observe(g)
			wantSame := func(g *rig.Guest, after string) {
				wantUndisturbed(g)
				testenv.Must(t, rig.Same("the state after "+after, c.observe(g), first))
			}
			g.Hibernate()
			g.Wake()
			wantSame(g, "a wake")
			g.Hibernate()
			g.Remove()
			g = r.Create(example, "node-2", shape)
			wantSame(g, "a move")
			fork := r.Create(example+"-fork", "node-2", shape, rig.ForkOf(g))
			wantSame(fork, "a fork")
			for _, container := range fork.Pod.Spec.Containers {
				fork.WantShIn(container.Name, "echo $HOSTNAME $(cat /etc/hostname)", fmt.Sprint(fork.Pod.Name, " ", fork.Pod.Name))
			}
			c.last(fork)
		})
	}
}

func TestDockerRunsUnderSystemdAndSurvivesAMove(t *testing.T) {
	r := rig.New(t)
	r.PushSystem(rig.Registry+"/lab/docker:1", testenv.Workload(t, "docker"), v1.Config{})
	shape := fromExample(r, "docker.yaml")
	g := r.Create("docker", "node-1", shape)
	g.Await("ready", "")
	g.WantSh("cat /proc/1/comm; systemctl is-system-running --wait; docker info --format '{{.Driver}} {{.CgroupVersion}}'", "systemd\nrunning\noverlay2 2")
	g.Sh(`set -e; mkdir /context; cd /context; cp /bin/busybox .
		printf '%s\n' 'FROM scratch' 'COPY busybox /' 'RUN ["/busybox", "mkdir", "/www"]' >Dockerfile
		docker build --tag token .
		docker run --detach --name token --memory 32m --publish 80:80 --tmpfs /www token /busybox sh -c '/busybox cat /proc/sys/kernel/random/uuid >/www/index.html; exec /busybox httpd -f -h /www'`)
	token := g.Page()
	g.WantSh("nft list tables | grep -c nat; docker exec token /busybox cat /sys/fs/cgroup/memory.max", "1\n33554432")

	g.Hibernate()
	g.Remove()
	g = r.Create("docker", "node-2", shape)
	g.WantPage(token)
	g.WantSh("docker run --rm token /busybox echo again", "again")
}
