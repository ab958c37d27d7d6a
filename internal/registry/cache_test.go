package registry

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestACacheIsBoundedAndItsEntriesExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c cache[int, int]
		for n := range maxCached + 2 {
			c.put(n, n, time.Duration(n+1)*time.Second)
		}
		has := func(n int) bool {
			value, found := c.get(n)
			return found && value == n
		}
		if len(c.entries) != maxCached || has(1) || !has(2) {
			t.Errorf("it has %d entries, or dropped the wrong ones", len(c.entries))
		}
		time.Sleep(3 * time.Second)
		if has(2) || !has(3) {
			t.Error("the wrong entries have expired")
		}
	})
}
