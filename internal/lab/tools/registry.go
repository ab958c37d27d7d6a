package tools

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

const registryModule = "github.com/distribution/distribution/v3/cmd/registry@v3.1.3"

const registryConfig = `version: 0.1
log: {level: warn}
storage:
  filesystem: {rootdirectory: %q}
  delete: {enabled: true}
http: {addr: %q, secret: lab}
`

// registry is the path of the cache's own registry. One on PATH is never used, because Debian's is too old to delete tags.
func (c Cache) registry() string { return c.path("bin", "registry") }

// Registry prepares dir for a Distribution registry on address, and returns the
// command line and the environment that run it.
func (c Cache) Registry(dir, address string) (line, env []string, err error) {
	config := filepath.Join(dir, "config.yaml")
	err = os.MkdirAll(dir, 0o700)
	if err == nil {
		err = os.WriteFile(config, fmt.Appendf(nil, registryConfig, filepath.Join(dir, "data"), address), 0o600)
	}
	// Without this variable, the registry tries to reach a trace collector.
	return []string{c.registry(), "serve", config}, []string{"OTEL_TRACES_EXPORTER=none"}, err
}

// CollectGarbage removes the blobs and manifests that no tag needs from the registry in dir.
func (c Cache) CollectGarbage(ctx context.Context, dir string) error {
	_, err := output(exec.CommandContext(ctx, c.registry(), "garbage-collect", "--quiet", "--delete-untagged", filepath.Join(dir, "config.yaml")))
	return err
}

func (c Cache) installRegistry(ctx context.Context) error { return c.goInstall(ctx, registryModule) }

func (c Cache) goInstall(ctx context.Context, module string) error {
	cmd := exec.CommandContext(ctx, "go", "install", module)
	cmd.Env = append(os.Environ(), "GOBIN="+c.path("bin"), "CGO_ENABLED=0")
	_, err := output(cmd)
	return err
}
