package cloudhypervisor

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
)

// maxAnswer is a hundred times the largest real one.
const maxAnswer = 4 << 20

var busy = backoff.Policy{First: 10 * time.Millisecond, Max: time.Second}

// client speaks to one hypervisor. Requests are served one at a time, so one
// that gets no answer may only be waiting its turn, and may still be carried out.
type client struct{ transport http.RoundTripper }

// refusal is an answer other than success. Its status says little: a call in the
// wrong state gets 500, and not the 405 of the specification.
type refusal struct {
	action string
	status int
	// causes goes from the general to the particular.
	causes string
}

func (r *refusal) Error() string { return fmt.Sprintf("%s: %d: %.600s", r.action, r.status, r.causes) }

func (c client) exchange(ctx context.Context, method, action string, body []byte) ([]byte, error) {
	for attempt := 0; ; attempt++ {
		request, err := http.NewRequestWithContext(ctx, method, "http://localhost/api/v1/"+action, bytes.NewReader(body))
		if err != nil {
			return nil, err
		}
		if body != nil {
			request.Header.Set("Content-Type", "application/json")
		}
		response, err := c.transport.RoundTrip(request)
		if err != nil {
			return nil, fmt.Errorf("%s: no answer: %w", action, err)
		}
		answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
		_ = response.Body.Close()
		switch {
		case err != nil:
			return nil, fmt.Errorf("%s: %w", action, err)
		case response.StatusCode/100 == 2:
			return answer, nil
		case response.StatusCode == http.StatusServiceUnavailable && busy.Sleep(ctx, attempt) == nil:
			continue // Its connections are taken, by requests given up while it was busy.
		}
		causes := []string{string(answer)}
		_ = json.Unmarshal(answer, &causes) // Anything else is shown as it is.
		return nil, &refusal{action, response.StatusCode, strings.Join(causes, ": ")}
	}
}

// act is for the actions that refuse any body, even an empty object.
func (c client) act(ctx context.Context, action string) error {
	_, err := c.exchange(ctx, http.MethodPut, action, nil)
	return err
}

func put[T vmConfig | netConfig | deviceID | snapshotConfig | restoreConfig](ctx context.Context, c client, action string, body T) error {
	encoded, err := json.Marshal(body)
	if err == nil {
		_, err = c.exchange(ctx, http.MethodPut, action, encoded)
	}
	return err
}

func get[T vmInfo | vmmPing](ctx context.Context, c client, action string) (decoded T, err error) {
	answer, err := c.exchange(ctx, http.MethodGet, action, nil)
	if err != nil {
		return decoded, err
	}
	if err := json.Unmarshal(answer, &decoded); err != nil {
		return decoded, fmt.Errorf("%s: %w", action, err)
	}
	return decoded, nil
}

type vmmPing struct {
	Version string `json:"version"`
}

type vmInfo struct {
	State  string   `json:"state"`
	Config vmConfig `json:"config"`
	// DeviceTree keeps a device until the guest has ejected it. Config drops it when asked to.
	DeviceTree map[string]json.RawMessage `json:"device_tree"`
}

type deviceID struct {
	ID string `json:"id"`
}

type snapshotConfig struct {
	DestinationURL string `json:"destination_url"`
}

type restoreConfig struct {
	SourceURL string `json:"source_url"`
	// Mode is only ever set to measure the arrangement that the driver does not use.
	Mode string `json:"memory_restore_mode,omitempty"`
	// Cards take the descriptors that come with the request, in order. The specification lacks this field.
	Cards []cardDescriptors `json:"net_fds,omitempty"`
}

type cardDescriptors struct {
	ID    string `json:"id"`
	Count int    `json:"num_fds"`
}
