package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const (
	monitoring    = "../deploy/monitoring/"
	prometheusURL = "127.0.0.1:9090"
)

// startPrometheus has the shipped configuration, but for its pace and its hosts.
func (r *rig) startPrometheus() {
	testenv.Require(r, testenv.Tools(r).CheckPrometheus())
	dir := r.TempDir()
	config := strings.NewReplacer("15s", "500ms", "host-7:", "10.200.0.11:", "host-7", "node-1", "host-8:", "10.200.0.12:", "host-8", "node-2").
		Replace(string(testenv.Value(os.ReadFile(monitoring + "prometheus.yml"))(r)))
	testenv.Must(r, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	r.run("cp", monitoring+"rules.yml", dir)
	r.daemon(nil, "prometheus", "--config.file="+dir+"/prometheus.yml", "--storage.tsdb.path="+dir+"/data", "--web.listen-address="+prometheusURL)
}

// numbers counts the series that a query gives now, apart from those that are not a number.
func (r *rig) numbers(query string) (count int, err error) {
	page, err := lab.Get(r.ctx, "http://"+prometheusURL+"/api/v1/query?query="+url.QueryEscape(query))
	var answer struct {
		Data struct {
			Result []struct{ Value [2]json.RawMessage }
		}
	}
	if err == nil {
		err = json.Unmarshal([]byte(page), &answer)
	}
	for _, series := range answer.Data.Result {
		if string(series.Value[1]) != `"NaN"` {
			count++
		}
	}
	return count, err
}

func (r *rig) awaitNumbers(query string, some bool) {
	r.Helper()
	testenv.Eventually(r, func() error {
		count, err := r.numbers(query)
		return errors.Join(err, same(query+" has data", count > 0, some))
	})
}

func TestOperatingPrometheusScrapesAlertsAndFillsTheDashboard(t *testing.T) {
	r := newRig(t)
	r.startPrometheus()
	r.awaitNumbers(`count(up{job="torpor", node=~"node-[12]"} == 1) == 2`, true)

	const alert = `ALERTS{alertname="TorporAddressOverdue", alertstate="firing", node="node-2", namespace="default", pod="watched"}`
	restoreDHCP := r.fault("dhcp", "node-2")
	g := r.create("watched", "node-2")
	r.awaitNumbers(alert, true)
	restoreDHCP()
	g.page()
	r.awaitNumbers(alert, false)

	g.hibernate()
	g.wake()
	g.page()
	r.create("refused", "node-2", r.with("hostNetwork: true")).await("failed", "hostNetwork")
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(monitoring+"dashboard.json"))(t), &dashboard))
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 {
			t.Error("a panel has no query")
		}
		for _, target := range panel.Targets {
			r.awaitNumbers(strings.NewReplacer("$node", ".*", "$__rate_interval", "10m").Replace(target.Expr), true)
		}
	}

	lint := exec.CommandContext(r.ctx, "promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(testenv.Value(lab.Get(r.ctx, metricsOf("node-2")))(t))
	said, _ := lint.CombinedOutput()
	for line := range strings.Lines(string(said)) {
		if !strings.HasPrefix(line, "cocoon_vk_") {
			t.Errorf("promtool says: %s", line)
		}
	}

	ofVM := fmt.Sprintf(`{job="torpor", vm=%q}`, g.vmName())
	r.awaitNumbers(ofVM, true)
	g.remove()
	r.awaitNumbers(ofVM, false)
}
