package registry

import (
	"sync"
	"time"
)

// maxCached limits the entries in each of a client's caches. It is several times the number of VMs
// that a node holds.
const maxCached = 4096

// cache keeps values until they expire. Its zero value is ready for use.
type cache[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]cached[V]
}

type cached[V any] struct {
	value   V
	expires time.Time
}

func (c *cache[K, V]) get(key K) (value V, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry, found := c.entries[key]
	if !found || !time.Now().Before(entry.expires) {
		return value, false
	}
	return entry.value, true
}

// put stores a value. If the cache is full, it first drops the entry that expires soonest.
func (c *cache[K, V]) put(key K, value V, lifetime time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[K]cached[V]{}
	}
	delete(c.entries, key)
	if len(c.entries) == maxCached {
		var victim K
		var earliest time.Time
		for other, entry := range c.entries {
			if earliest.IsZero() || entry.expires.Before(earliest) {
				victim, earliest = other, entry.expires
			}
		}
		delete(c.entries, victim)
	}
	c.entries[key] = cached[V]{value, time.Now().Add(lifetime)}
}

func (c *cache[K, V]) drop(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, key)
}
