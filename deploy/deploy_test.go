package deploy

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

func read(t *testing.T, path string) string { return string(testenv.Value(os.ReadFile(path))(t)) }

func run(t *testing.T, line ...string) string {
	t.Helper()
	said, err := exec.CommandContext(t.Context(), line[0], line[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", line, err, said)
	}
	return string(said)
}

func TestEveryAlertIsTestedAndHasARunbookEntry(t *testing.T) {
	testenv.Require(t, testenv.Tools(t).CheckPrometheus())
	run(t, "promtool", "check", "config", "--lint-fatal", "monitoring/prometheus.yml")
	run(t, "promtool", "test", "rules", "monitoring/rules_test.yml")
	names := func(pattern, path string) (found []string) {
		for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(read(t, path), -1) {
			found = append(found, strings.ToLower(match[1]))
		}
		return found
	}
	alerts := names(`- alert: (\w+)`, "monitoring/rules.yml")
	for what, listed := range map[string][]string{
		"links": names(`troubleshooting.md#(\w+)`, "monitoring/rules.yml"), "tests": names(`- name: (\w+)`, "monitoring/rules_test.yml"),
		"runbook": names(`### (Torpor\w+)`, "../docs/guides/troubleshooting.md"),
	} {
		if len(alerts) == 0 || !slices.Equal(listed, alerts) {
			t.Errorf("the alerts are %q, and the %s %q", alerts, what, listed)
		}
	}
}

func TestTheOperatorGetsTheSameRulesAndDashboard(t *testing.T) {
	testenv.Tools(t)
	_, spec, _ := strings.Cut(read(t, "monitoring/prometheus-rule.yaml"), "\nspec:")
	if strings.ReplaceAll(spec, "\n  ", "\n") != "\n"+read(t, "monitoring/rules.yml") {
		t.Error("run: make deploy/monitoring/prometheus-rule.yaml")
	}
	built := run(t, "kubectl", "kustomize", "monitoring")
	for _, part := range []string{"kind: ScrapeConfig", "kind: PrometheusRule", "grafana_dashboard", `"uid": "torpor"`} {
		if !strings.Contains(built, part) {
			t.Errorf("the manifests lack %s", part)
		}
	}
}

func TestNoRightHasAWildcard(t *testing.T) {
	for _, manifest := range []string{RBAC, OtherCredentials} {
		if rights := testenv.Value(Rights(manifest))(t); len(rights) == 0 || strings.Contains(manifest, "*") || strings.Contains(manifest, `apiGroups: ["",`) {
			t.Errorf("%+v", rights)
		}
	}
}
