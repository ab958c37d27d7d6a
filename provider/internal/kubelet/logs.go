package kubelet

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// logs serves a container's log. The library's handler is not used, because it cannot tell --tail=0 from no
// --tail.
func (s *Server) logs(w http.ResponseWriter, r *http.Request) {
	pod, container, err := s.find(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusNotFound)
		return
	}
	values := parameters{Values: r.URL.Query()}
	query := values.query()
	previous := values.flag("previous")
	follow := values.flag("follow")
	if err := values.problems; err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	write, err := s.Machines.Logs(string(pod.UID), container.InGuest, previous, follow, query)
	if errors.Is(err, machine.ErrNoPrevious) {
		err = fmt.Errorf("previous terminated container %q in pod %q not found", container.Name, pod.Name)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}

	w.Header().Set("Content-Type", "text/plain")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	out := flushed{w, http.NewResponseController(w)}
	_ = out.Flush() // A client that follows the log waits for the headers.
	if err := write(r.Context(), out); err != nil && r.Context().Err() == nil {
		fmt.Fprintln(out, "torpor: cannot read the log:", err)
	}
}

// parameters parses query parameters, and collects the problems with those that have been read.
type parameters struct {
	url.Values
	problems error
}

func (p *parameters) query() podlog.Query {
	q := podlog.Query{Tail: p.number("tailLines"), Timestamps: p.flag("timestamps")}
	if most := p.number("limitBytes"); most != nil {
		q.MaxBytes = *most
	}
	if ago := p.number("sinceSeconds"); ago != nil {
		q.Since = time.Now().Add(-podconfig.Seconds(*ago))
	}
	var err error
	if p.Has("sinceTime") {
		q.Since, err = time.Parse(time.RFC3339, p.Get("sinceTime"))
	}
	p.require(err == nil, "sinceTime", "a time such as 2030-01-02T15:04:05Z")
	p.require(!p.Has("stream") || p.Get("stream") == "All", "stream", "All, since the node does not keep stdout and stderr apart")
	return q
}

func (p *parameters) require(holds bool, name, want string) {
	if !holds {
		p.problems = errors.Join(p.problems, fmt.Errorf("%s is %.40q, and must be %s", name, p.Get(name), want))
	}
}

func (p *parameters) flag(name string) bool {
	value, err := strconv.ParseBool(p.Get(name))
	p.require(err == nil || !p.Has(name), name, "true or false")
	return value
}

func (p *parameters) number(name string) *int64 {
	if !p.Has(name) {
		return nil
	}
	value, err := strconv.ParseInt(p.Get(name), 10, 64)
	p.require(err == nil && value >= 0, name, "a whole number from 0")
	return &value
}

// flushed sends each write to the client at once, and gives up on a client that stops reading.
type flushed struct {
	http.ResponseWriter
	*http.ResponseController
}

func (f flushed) Write(p []byte) (int, error) {
	_ = f.SetWriteDeadline(time.Now().Add(idleLimit))
	n, err := f.ResponseWriter.Write(p)
	return n, errors.Join(err, f.Flush(), f.SetWriteDeadline(time.Time{}))
}
