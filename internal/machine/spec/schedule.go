package spec

import (
	"errors"
	"fmt"
	"strings"
	"time"
	_ "time/tzdata" // Every node reads a schedule alike, whatever zones its host knows.

	"github.com/robfig/cron/v3"
)

const maxSchedule = 256

// Schedule is in the format of a CronJob's. It is in UTC, unless it begins with CRON_TZ=ZONE. The empty one has no times.
type Schedule string

func (s Schedule) parse() (cron.Schedule, error) {
	// The parser needs a space after a zone.
	text := string(s) + " "
	if !strings.HasPrefix(text, "CRON_TZ=") && !strings.HasPrefix(text, "TZ=") {
		text = "CRON_TZ=UTC " + text
	}
	return cron.ParseStandard(text)
}

// Check says why the schedule cannot be used.
func (s Schedule) Check() error {
	if len(s) > maxSchedule {
		return fmt.Errorf("it has more than %d bytes", maxSchedule)
	}
	_, err := s.parse()
	if err == nil && s.Next(time.Now()).IsZero() {
		return errors.New("it has no time in the next five years")
	}
	return err
}

// Next returns the first of its times after the given one, or the zero time.
func (s Schedule) Next(after time.Time) time.Time {
	schedule, err := s.parse()
	if err != nil {
		return time.Time{}
	}
	return schedule.Next(after).UTC()
}
