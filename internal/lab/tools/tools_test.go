package tools

import (
	"context"
	"io"
	"strings"
	"testing"
)

func TestOnlyOneInstallationRunsInACacheAtATime(t *testing.T) {
	cache := Cache(t.TempDir())
	installed := 0
	second := []tool{{name: "second", install: func(context.Context) error {
		installed++
		return nil
	}}}
	first := []tool{{name: "first", install: func(ctx context.Context) error {
		return cache.install(ctx, io.Discard, second)
	}}}

	err := cache.install(t.Context(), io.Discard, first)
	if installed != 0 || err == nil || !strings.Contains(err.Error(), "another process is installing") {
		t.Fatalf("during another installation, %d tools were installed, with the error %v", installed, err)
	}
	if err := cache.install(t.Context(), io.Discard, second); err != nil || installed != 1 {
		t.Fatalf("afterwards, %d tools were installed, with the error %v", installed, err)
	}
}
