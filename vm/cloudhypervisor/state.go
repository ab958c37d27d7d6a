package cloudhypervisor

import (
	"encoding/json"
	"fmt"
	"os"
)

// forgetRanges edits saved device state to say that all RAM is in the memory file, as it is for a
// shared mapping. Otherwise a restore would copy every page onto itself.
func forgetRanges(path string) error {
	state, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	state, err = edit(state, []string{"snapshots", "memory-manager", "snapshot_data", "state"}, func(quoted []byte) ([]byte, error) {
		var text string
		if err := json.Unmarshal(quoted, &text); err != nil {
			return nil, err
		}
		inner, err := edit([]byte(text), []string{"memory_ranges", "data"}, func([]byte) ([]byte, error) { return []byte("[]"), nil })
		if err != nil {
			return nil, err
		}
		return json.Marshal(string(inner))
	})
	if err != nil {
		return fmt.Errorf("read the hypervisor's state: %w", err)
	}
	return os.WriteFile(path, state, 0o600)
}

// edit replaces the JSON value at a path of keys, and leaves all other values as they are written.
func edit(document []byte, keys []string, change func([]byte) ([]byte, error)) ([]byte, error) {
	if len(keys) == 0 {
		return change(document)
	}
	var fields map[string]json.RawMessage
	err := json.Unmarshal(document, &fields)
	if err == nil && fields[keys[0]] == nil {
		err = fmt.Errorf("it has no %s", keys[0])
	}
	if err == nil {
		fields[keys[0]], err = edit(fields[keys[0]], keys[1:], change)
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(fields)
}
