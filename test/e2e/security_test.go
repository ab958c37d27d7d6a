package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// callKubelet calls a route of node-1's kubelet port.
func callKubelet(r *rig.Rig, route, token string, certificates ...tls.Certificate) (status int, body string) {
	r.Helper()
	request := testenv.Value(http.NewRequestWithContext(r.Ctx, http.MethodGet, "https://10.200.0.11:10250"+route, nil))(r)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: certificates}}).RoundTrip(request)
	testenv.Must(r, err)
	defer response.Body.Close()
	return response.StatusCode, string(testenv.Value(io.ReadAll(response.Body))(r))
}

// createAccount creates a ServiceAccount with the given RBAC rule, and returns a token for it.
func createAccount(r *rig.Rig, name, rules string) string {
	r.Apply(fmt.Sprintf(`{apiVersion: v1, kind: ServiceAccount, metadata: {name: %s}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: %[1]s}, rules: [{apiGroups: [""], %[2]s}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: %[1]s},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: %[1]s}, subjects: [{kind: ServiceAccount, namespace: default, name: %[1]s}]}`, name, rules))
	return strings.TrimSpace(r.MustKubectl("create", "token", name))
}

func TestTheKubeletPortLetsInOnlyThoseWithLeaveAndShowsNoSecret(t *testing.T) {
	t.Parallel()
	const secret = "correct-horse-battery"
	r := rig.New(t)
	scraper := createAccount(r, "scraper", "verbs: [get], resources: [nodes/stats, nodes/metrics]")
	reader := createAccount(r, "reader", "verbs: [get], resources: [nodes/proxy]")
	neighbour := createAccount(r, "neighbour", `verbs: ["*"], resources: [nodes/proxy, nodes/stats, nodes/metrics], resourceNames: [node-2]`)
	r.Apply(`{apiVersion: v1, kind: Secret, metadata: {name: named}, stringData: {KEY: ` + secret + `}}
---
{apiVersion: v1, kind: Secret, metadata: {name: unnamed}}`)
	g := r.Create("discreet", "node-1", r.WithSpec("volumes: [{name: v, secret: {secretName: named}}]"),
		r.WithContainer("{envFrom: [{secretRef: {name: named}}], volumeMounts: [{name: v, mountPath: /v}]}"))
	g.Await("ready", "")
	g.WantSh("echo $KEY $(cat /v/KEY)", secret+" "+secret)

	public, private, err := cert.GenerateSelfSignedCertKey("kube-apiserver", nil, nil)
	testenv.Must(t, err)
	forged := testenv.Value(tls.X509KeyPair(public, private))(t)
	apiServer := testenv.Value(tls.LoadX509KeyPair(filepath.Join(string(r.Lab), "kubelet-client.crt"), filepath.Join(string(r.Lab), "kubelet-client.key")))(t)
	const container = "/default/discreet/main"
	// The statuses are for the scraper, the reader and the API server.
	// An authorized session gets 400, because the request has no upgrade header.
	for route, want := range map[string][3]int{
		"/stats/summary": {200, 403, 200}, "/metrics/resource": {200, 403, 200},
		"/pods": {403, 200, 200}, "/healthz": {403, 200, 200}, "/containerLogs" + container: {403, 200, 200},
		"/exec" + container + "?command=env&output=1": {403, 403, 400}, "/attach" + container + "?output=1": {403, 403, 400},
		"/portForward/default/discreet":                    {403, 403, 400},
		"/containerLogs" + container + "?tailLines=-1":     {403, 400, 400},
		"/containerLogs/default/absent/main":               {403, 404, 404},
		"/runningpods/":                                    {403, 404, 404},
		"/configz":                                         {403, 404, 404},
		"/stats/summary%2F..%2F..%2Fpods":                  {403, 404, 404},
		"/containerLogs/default/..%2F..%2Frecord.json/any": {403, 404, 404},
	} {
		expect := func(who string, want int, token string, certificates ...tls.Certificate) {
			if status, body := callKubelet(r, route, token, certificates...); status != want || strings.Contains(body, secret) {
				t.Errorf("%s gets %d for %s, want %d and no secret: %.200s", who, status, route, want, body)
			}
		}
		expect("a stranger", http.StatusUnauthorized, "")
		expect("a made-up token", http.StatusUnauthorized, "made-up")
		expect("a forged certificate", http.StatusUnauthorized, "", forged)
		expect("another node's caller", http.StatusForbidden, neighbour)
		expect("the scraper", want[0], scraper)
		expect("the reader", want[1], reader)
		expect("the API server", want[2], "", apiServer)
	}

	// Only the guest's memory has the secret.
	for _, root := range []string{g.VMDir(), r.Lab.Log("node-1")} {
		testenv.Must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if name := entry.Name(); entry.Type().IsRegular() && name != "memory" && name != "disk" && strings.Contains(string(testenv.Value(os.ReadFile(path))(t)), secret) {
				t.Errorf("%s has the secret", path)
			}
			return err
		}))
	}

	// watches counts the node's open watches on the Secret "named".
	watches := func() (open int) {
		for line := range strings.Lines(string(testenv.Value(os.ReadFile(r.Lab.Log("audit")))(t))) {
			var event struct {
				Verb, Stage, UserAgent string
				ObjectRef              struct{ Name, Resource string }
			}
			if json.Unmarshal([]byte(line), &event) != nil || event.ObjectRef.Resource != "secrets" && event.ObjectRef.Resource != "configmaps" {
				continue // The line is incomplete, or about another resource.
			}
			if strings.HasPrefix(event.UserAgent, "kubectl/") {
				continue // Another test has tried what a node's certificate allows.
			}
			if name := event.ObjectRef.Name; name == "" || name == "unnamed" {
				t.Fatalf("a node asked for more than its pods name: %s", line)
			} else if name == "named" && event.Verb == "watch" {
				open += map[string]int{"RequestReceived": 1, "ResponseComplete": -1}[event.Stage]
			}
		}
		return open
	}
	testenv.Must(t, rig.Same("watches", watches(), 1))
	g.Remove()
	testenv.Eventually(t, func() error { return rig.Same("watches", watches(), 0) })
}
