package podconfig

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// maxCommand bounds a command and its environment once references are expanded.
const maxCommand = 1 << 20

var variableReference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// variables is an environment in which later entries win.
type variables struct {
	entries []string
	values  map[string]string
	// room is how many bytes are left of maxCommand. It is negative once that is exceeded.
	room int
}

func newVariables() *variables { return &variables{values: map[string]string{}, room: maxCommand} }

func (v *variables) set(name, value string) {
	v.room -= len(name) + len(value)
	if v.room >= 0 {
		v.values[name] = value
		v.entries = append(v.entries, name+"="+value)
	}
}

// expand replaces $(NAME) and $$ as Kubernetes does.
func (v *variables) expand(text string) string {
	room := v.room
	return variableReference.ReplaceAllStringFunc(text, func(match string) string {
		if match == "$$" {
			return "$"
		}
		value, known := v.values[match[2:len(match)-1]]
		room -= len(value)
		if room < 0 {
			v.room = room
		}
		if !known || room < 0 {
			return match
		}
		return value
	})
}

func (v *variables) expandAll(words []string) (expanded []string) {
	for _, word := range words {
		word = v.expand(word)
		expanded = append(expanded, word)
		v.room -= len(word)
	}
	return expanded
}

func (v *variables) check() error {
	if v.room < 0 {
		return errors.New("command, args and env together are larger than 1 MiB; mount large values as files")
	}
	if n := slices.IndexFunc(v.entries, func(entry string) bool { return strings.ContainsRune(entry, 0) }); n >= 0 {
		name, _, _ := strings.Cut(v.entries[n], "=")
		return fmt.Errorf("the variable %.253q has a zero byte, which no environment can hold; mount it as a file", name)
	}
	return nil
}

// CheckCommand returns an error if a container's command and literal variables are invalid by themselves, before
// any values from the cluster are added.
func CheckCommand(container *corev1.Container) error {
	v := newVariables()
	for _, variable := range container.Env {
		v.set(variable.Name, v.expand(variable.Value))
	}
	v.expandAll(slices.Concat(container.Command, container.Args))
	return v.check()
}

func (b builder) environment() (*variables, error) {
	v := newVariables()
	problems := b.loadServiceVariables()
	for _, entry := range b.services {
		name, value, _ := strings.Cut(entry, "=")
		v.set(name, value)
	}
	for _, from := range b.container.EnvFrom {
		found := &content{}
		var err error
		if ref := from.SecretRef; ref != nil {
			found, err = b.read(secret, ref.Name, ref.Optional)
		} else if ref := from.ConfigMapRef; ref != nil {
			found, err = b.read(configMap, ref.Name, ref.Optional)
		}
		if err != nil {
			problems = errors.Join(problems, wrap("envFrom", err))
			continue
		}
		for _, key := range slices.Sorted(maps.Keys(found.text)) {
			v.set(from.Prefix+key, string(found.text[key]))
		}
	}
	for _, variable := range b.container.Env {
		if variable.ValueFrom == nil {
			v.set(variable.Name, v.expand(variable.Value))
			continue
		}
		if variable.ValueFrom.FileKeyRef != nil {
			continue // The guest reads the file.
		}
		value, has, err := b.valueFrom(variable.ValueFrom)
		if err != nil {
			problems = errors.Join(problems, wrap(fmt.Sprintf("the variable %.253q", variable.Name), err))
		} else if has {
			v.set(variable.Name, value)
		}
	}
	return v, problems
}

func (b builder) valueFrom(from *corev1.EnvVarSource) (value string, has bool, err error) {
	key := func(of kind, name, key string, optional *bool) (string, bool, error) {
		found, err := b.read(of, name, optional)
		if err != nil {
			return "", false, err
		}
		value, has := found.text[key]
		if !has && !isSet(optional) {
			err = fmt.Errorf("%s has no key %.253q", reference{kind: of, name: name}, key)
		}
		return string(value), has, err
	}
	if ref := from.SecretKeyRef; ref != nil {
		return key(secret, ref.Name, ref.Key, ref.Optional)
	}
	if ref := from.ConfigMapKeyRef; ref != nil {
		return key(configMap, ref.Name, ref.Key, ref.Optional)
	}
	value, err = b.downward(from.FieldRef, from.ResourceFieldRef)
	return value, true, err
}
