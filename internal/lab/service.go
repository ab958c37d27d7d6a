package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/host/process"
)

// startLimit allows for a small machine that is busy with other work.
const startLimit = 5 * time.Minute

var poll = backoff.Policy{First: 20 * time.Millisecond, Max: 200 * time.Millisecond}

// service is a running program of the lab. Its directory and its log are named after it.
type service struct {
	name, log string
	// logged is the length of the log before this start.
	logged int64
	*process.Process
}

func (in *Inside) start(name string, env []string, line ...string) (service, error) {
	s := service{name: name, log: in.Log(name)}
	if err := os.MkdirAll(in.path(name), 0o700); err != nil {
		return s, err
	}
	log, err := os.OpenFile(s.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return s, err
	}
	defer log.Close()
	s.logged, _ = log.Seek(0, io.SeekEnd)     // At worst, an error shows older lines too.
	cmd := exec.Command(line[0], line[1:]...) //nolint:noctx // The service outlives this command.
	cmd.Dir = in.path(name)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + cmd.Dir}, env...)
	s.Process, err = process.Start(cmd.Dir, cmd)
	if err != nil {
		return s, fmt.Errorf("start %s: %w", name, err)
	}
	return s, nil
}

// await returns once check succeeds, and fails early if the service exits.
func (s service) await(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	var last error
	err := poll.Until(ctx, func() (bool, error) {
		select {
		case <-s.Done():
			last = nil
			return false, errors.New("it exited")
		default:
			last = check(ctx)
			return last == nil, nil
		}
	})
	if err != nil {
		said, _ := os.ReadFile(s.log)
		said = said[min(int(s.logged), len(said)):]
		said = said[max(0, len(said)-1500):]
		return fmt.Errorf("wait for %s: %w\nits log ends with:\n%s", s.name, errors.Join(err, last), said)
	}
	return nil
}

// Get sends a GET request, and returns the body. Any status but 200 is an error.
func Get(ctx context.Context, url string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	request.Close = true // A reused connection could be one that a hibernation has broken.
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, 16<<20))
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("get %s: %s: %.200s", url, response.Status, body)
	}
	return string(body), err
}

func answers(url string) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := Get(ctx, url)
		return err
	}
}
