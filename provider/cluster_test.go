package provider

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
)

func TestAProxys404IsNoAnswer(t *testing.T) {
	for name, body := range map[string]string{
		"text":   "404 page not found",
		"status": `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "details": {}, "code": 404}`,
	} {
		proxy := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) {
			if name == "status" {
				out.Header().Set("Content-Type", "application/json")
			}
			out.WriteHeader(http.StatusNotFound)
			fmt.Fprint(out, body)
		}))
		defer proxy.Close()
		ctx, client := t.Context(), kubernetes.NewForConfigOrDie(&rest.Config{Host: proxy.URL, QPS: -1})
		c, errs := NewCluster(client, Editor{}, "torpor-vms"), map[string]error{}
		_, errs["ReadLease"] = c.ReadLease(ctx, "team", "desk")
		_, errs["Namespace"] = c.Namespace(ctx, "team")
		_, errs["HandOver"] = c.HandOver(ctx, ownership.Namespace{UID: "n"})
		_, errs["PodExists"] = c.PodExists(ctx, spec.Pod{Namespace: "team", Name: "desk"})
		_, errs["TopController"] = c.TopController(ctx, "team", spec.Controller{Name: "ReplicaSet/web-1"})
		_, errs["LifetimeOver"] = c.LifetimeOver(ctx, "team", spec.Lifetime{Controller: spec.Controller{APIVersion: "apps/v1", Name: "StatefulSet/db", UID: "s"}})
		_, errs["ID"] = c.ID(ctx)
		_, errs["SetDeleted"] = c.SetDeleted(ctx, "team", "CocoonSet/seat", "s")
		_, errs["the heartbeat"] = (&Provider{client: client, node: Node{Name: "node-1"}}).leaseIsRenewed(ctx, new(heartbeat))
		for call, err := range errs {
			if err == nil {
				t.Errorf("%s takes a 404 with a %s for an answer", call, name)
			}
		}
	}
}
