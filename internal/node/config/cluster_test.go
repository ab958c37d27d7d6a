package config

import (
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

func TestAKubeconfigReadsTheSameHoweverItIsSaved(t *testing.T) {
	const text = `clusters:
- name: c
  cluster:
    server: https://api.example:6443
users: [{name: u, user: {token: sesame}}]
contexts: [{name: x, context: {cluster: c, user: u}}]
current-context: x
`
	const asJSON = `{"clusters": [{"name": "c", "cluster": {"server": "https://api.example:6443"}}], "users": [{"name": "u", "user": {"token": "sesame"}}],
"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}`
	padded := strings.NewReplacer("sesame", `" sesame\n"`, "https://api.example:6443", `" https://api.example:6443 "`).Replace(text)
	for _, text := range slices.Concat(asPeopleSaveIt(t, text), asPeopleSaveIt(t, asJSON), []string{padded}) {
		config, err := testenv.Value(parse(t, map[string]string{"KUBECONFIG": `"` + saved(t, text) + "\" \r"}))(t).restConfig()
		if err != nil || config.Host != "https://api.example:6443" || config.BearerToken != "sesame" {
			t.Errorf("%q gives %+v, %v", text, config, err)
		}
	}
	for text, says := range map[string]string{strings.Replace(text, "    server", "\tserver", 1): "line 4", "": "no cluster is configured"} {
		_, err := testenv.Value(parse(t, nil, "--kubeconfig="+saved(t, text)))(t).Client()
		testenv.Refused(t, err, "--kubeconfig", says)
	}
}
