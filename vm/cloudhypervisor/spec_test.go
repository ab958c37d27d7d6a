package cloudhypervisor

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
)

const specVariable = "TORPOR_TEST_CLOUD_HYPERVISOR_SPEC"

type schema struct {
	Ref        string `json:"$ref"`
	Type       string
	Enum       []string
	Required   []string
	Properties map[string]schema
	Items      *schema
}

type specification struct {
	Paths map[string]map[string]struct {
		RequestBody struct {
			Content map[string]struct{ Schema schema }
		}
	}
	Components struct{ Schemas map[string]schema }
}

// check validates a value against a schema. Unlike the specification, it rejects unknown fields.
func (s specification) check(at string, value json.RawMessage, want schema) (problems []string) {
	if want.Ref != "" {
		want = s.Components.Schemas[path.Base(want.Ref)]
	}
	var (
		fields map[string]json.RawMessage
		items  []json.RawMessage
		text   string
		err    error
	)
	switch want.Type {
	case "object":
		err = json.Unmarshal(value, &fields)
	case "array":
		err = json.Unmarshal(value, &items)
	case "string":
		err = json.Unmarshal(value, &text)
	case "integer":
		err = json.Unmarshal(value, new(int64))
	case "boolean":
		err = json.Unmarshal(value, new(bool))
	default:
		return []string{at + " is not in the specification"}
	}
	if err != nil || len(want.Enum) > 0 && !slices.Contains(want.Enum, text) {
		problems = append(problems, fmt.Sprintf("%s is %s, not %s %v", at, value, want.Type, want.Enum))
	}
	for _, name := range want.Required {
		if fields[name] == nil {
			problems = append(problems, at+" lacks "+name)
		}
	}
	for name, field := range fields {
		problems = append(problems, s.check(at+"."+name, field, want.Properties[name])...)
	}
	for _, item := range items {
		problems = append(problems, s.check(at+"[]", item, *want.Items)...)
	}
	return problems
}

func TestRequestsFollowTheSpecification(t *testing.T) {
	text, err := os.ReadFile(cmp.Or(os.Getenv(specVariable), "../../../shared/specs/cloud-hypervisor-v53.openapi.yaml"))
	if err != nil {
		testenv.Without(t, testenv.ReferenceFiles, fmt.Sprintf("missing: Cloud Hypervisor's OpenAPI specification, which %s names: %v", specVariable, err))
	}
	var spec specification
	testenv.Must(t, yaml.Unmarshal(text, &spec))
	// The specification omits net_fds, which Cloud Hypervisor's RestoreConfig has had since version 40.
	spec.Components.Schemas["RestoreConfig"].Properties["net_fds"] = schema{Type: "array", Items: &schema{
		Type: "object", Required: []string{"id", "num_fds"}, Properties: map[string]schema{"id": {Type: "string"}, "num_fds": {Type: "integer"}},
	}}
	check := func(e exchange) []string {
		method, action, _ := strings.Cut(e.Call, " ")
		operation, known := spec.Paths["/"+action][strings.ToLower(method)]
		body, takesBody := operation.RequestBody.Content["application/json"]
		if !known || takesBody != (e.Request != nil) {
			return []string{e.Call + " is unknown, or has or lacks a body"}
		} else if !takesBody {
			return nil
		}
		return spec.check(action, e.Request, body.Schema)
	}

	unrecorded := testenv.Value(json.Marshal(configure(vm.Spec{HugePages: true, Windows: true, Balloon: true, Firmware: "firmware"})))(t)
	for _, e := range append(recorded(t), exchange{Call: "PUT vm.create", Request: unrecorded}, exchange{Call: "PUT vm.power-button"}) {
		for _, problem := range check(e) {
			t.Error(problem)
		}
	}
	wrong := exchange{Call: "PUT vm.create", Request: []byte(`{"landlock":true,"serial":{"mode":"tty"}}`)}
	if problems := check(wrong); len(problems) != 3 {
		t.Errorf("of a misspelt field, a wrong value and a missing field, the check finds %q", problems)
	}
}
