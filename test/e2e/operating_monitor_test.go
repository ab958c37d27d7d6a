package e2e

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
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

const (
	monitoring    = "../../deploy/monitoring/"
	prometheusURL = "127.0.0.1:9090"
)

// startPrometheus runs Prometheus with the shipped configuration, changing only its intervals and targets.
func startPrometheus(r *rig.Rig) {
	testenv.Require(r, testenv.Tools(r).CheckPrometheus())
	dir := r.TempDir()
	config := strings.NewReplacer("15s", "500ms", "host-7:", "10.200.0.11:", "host-7", "node-1", "host-8:", "10.200.0.12:", "host-8", "node-2").
		Replace(string(testenv.Value(os.ReadFile(monitoring + "prometheus.yml"))(r)))
	testenv.Must(r, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	r.Run("cp", monitoring+"rules.yml", dir)
	r.StartDaemon(nil, "prometheus", "--config.file="+dir+"/prometheus.yml", "--storage.tsdb.path="+dir+"/data", "--web.listen-address="+prometheusURL)
}

// countSeries counts the series that a query returns now, leaving out those whose value is NaN.
func countSeries(r *rig.Rig, query string) (count int, err error) {
	page, err := lab.Get(r.Ctx, "http://"+prometheusURL+"/api/v1/query?query="+url.QueryEscape(query))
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

// awaitData waits until a query returns some series, or none.
func awaitData(r *rig.Rig, query string, some bool) {
	r.Helper()
	testenv.Eventually(r, func() error {
		count, err := countSeries(r, query)
		return errors.Join(err, rig.Same(query+" has data", count > 0, some))
	})
}

func TestOperatingPrometheusScrapesAlertsAndFillsTheDashboard(t *testing.T) {
	r := rig.New(t)
	startPrometheus(r)
	awaitData(r, `count(up{job="torpor", node=~"node-[12]"} == 1) == 2`, true)

	const alert = `ALERTS{alertname="TorporAddressOverdue", alertstate="firing", node="node-2", namespace="default", pod="watched"}`
	restoreDHCP := r.Fault("dhcp", "node-2")
	g := r.Create("watched", "node-2")
	awaitData(r, alert, true)
	restoreDHCP()
	g.Page()
	awaitData(r, alert, false)

	g.Hibernate()
	g.Wake()
	g.Page()
	r.Create("refused", "node-2", r.WithSpec("hostNetwork: true")).Await("failed", "hostNetwork")
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(monitoring+"dashboard.json"))(t), &dashboard))
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 {
			t.Error("a panel has no query")
		}
		for _, target := range panel.Targets {
			awaitData(r, strings.NewReplacer("$node", ".*", "$__rate_interval", "10m").Replace(target.Expr), true)
		}
	}

	lint := exec.CommandContext(r.Ctx, "promtool", "check", "metrics")
	lint.Stdin = strings.NewReader(testenv.Value(lab.Get(r.Ctx, rig.MetricsURL("node-2")))(t))
	said, _ := lint.CombinedOutput()
	for line := range strings.Lines(string(said)) {
		if !strings.HasPrefix(line, "cocoon_vk_") {
			t.Errorf("promtool says: %s", line)
		}
	}

	ofVM := fmt.Sprintf(`{job="torpor", vm=%q}`, g.VMName())
	awaitData(r, ofVM, true)
	g.Remove()
	awaitData(r, ofVM, false)
}
