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

// maxAnswer limits the size of a response. It is a hundred times the largest real one.
const maxAnswer = 4 << 20

var busy = backoff.Policy{First: 10 * time.Millisecond, Max: time.Second}

// client calls the REST API of one hypervisor. The hypervisor serves one request at a time, so a
// request that timed out may only be queued, and may still be carried out.
type client struct{ transport http.RoundTripper }

// apiError is an error response from the API. Its status is of little use: a call made in the wrong
// state gets 500, although the specification says 405.
type apiError struct {
	action string
	status int
	// causes is the hypervisor's chain of errors, outermost first.
	causes string
}

func (r *apiError) Error() string { return fmt.Sprintf("%s: %d: %.600s", r.action, r.status, r.causes) }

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
			// The hypervisor is out of connections, because abandoned requests still hold them.
			continue
		}
		causes := []string{string(answer)}
		// A body that is not a JSON list is shown unchanged.
		_ = json.Unmarshal(answer, &causes)
		return nil, &apiError{action, response.StatusCode, strings.Join(causes, ": ")}
	}
}

// act sends an action without a body. Such actions reject even an empty object.
func (c client) act(ctx context.Context, action string) error {
	_, err := c.exchange(ctx, http.MethodPut, action, nil)
	return err
}

func put[T vmConfig | netConfig | deviceID | diskSize | snapshotConfig | restoreConfig](ctx context.Context, c client, action string, body T) error {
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
	// DeviceTree lists a device until the guest has ejected it. Config drops the device as soon as its
	// removal is requested.
	DeviceTree map[string]json.RawMessage `json:"device_tree"`
}

type deviceID struct {
	ID string `json:"id"`
}

type diskSize struct {
	ID    string `json:"id"`
	Bytes int64  `json:"desired_size"`
}

type snapshotConfig struct {
	DestinationURL string `json:"destination_url"`
}

type restoreConfig struct {
	SourceURL string `json:"source_url"`
	// Mode is set only by tests, to measure a restore mode that the driver does not use.
	Mode string `json:"memory_restore_mode,omitempty"`
	// NICs are assigned the file descriptors sent with the request, in order. The hypervisor accepts
	// this field although its specification omits it.
	NICs []nicDescriptors `json:"net_fds,omitempty"`
}

type nicDescriptors struct {
	ID    string `json:"id"`
	Count int    `json:"num_fds"`
}
