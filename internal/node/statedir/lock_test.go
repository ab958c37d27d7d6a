package statedir

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/test/testenv"
)

func TestADaemonWaitsOnlyForALockThatIsAboutToEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		first := testenv.Value(Lock(dir))(t)
		_, err := Lock(dir)
		testenv.Refused(t, err, "another node uses "+dir)

		time.AfterFunc(time.Second, func() { _ = first.Close() })
		testenv.Must(t, testenv.Value(Lock(dir))(t).Close())
	})
}
