package tools

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"slices"
)

// The official clients of Kubernetes and agent-sandbox are only for tests. Each directory's name has the versions of what is in it.
const (
	pythonClientVersion, sandboxClientVersion, javaScriptClientVersion = "37.0.3", "1.0.11", "2.0.2"

	pythonClient, sandboxClient           = "kubernetes==" + pythonClientVersion, "k8s-agent-sandbox==" + sandboxClientVersion
	pythonClientDir                       = "python-client-" + pythonClientVersion + "-" + sandboxClientVersion
	javaScriptClient, javaScriptClientDir = "@kubernetes/client-node@" + javaScriptClientVersion, "javascript-client-" + javaScriptClientVersion
)

// runtime is an interpreter with its package manager.
type runtime struct {
	program string
	// check holds arguments with which the program succeeds only if it is new enough.
	check []string
	// packages are the conda-forge packages that provide the runtime.
	packages []string
}

var (
	python = runtime{"python3", []string{"-c", "import pip, sys; sys.exit(sys.version_info < (3, 11))"}, []string{"python=3.12", "pip"}}
	node   = runtime{"node", []string{"-e", `
		const [major, minor] = process.versions.node.split(".").map(Number);
		require("child_process").execFileSync("npm", ["--version"]);
		process.exit(major * 100 + minor < 2219 ? 1 : 0);`}, []string{"nodejs=22"}}
)

// PythonClient returns a command that runs Python with the official clients of Kubernetes and agent-sandbox.
func (c Cache) PythonClient(ctx context.Context, args ...string) *exec.Cmd {
	cmd := c.runtimeCommand(ctx, pythonClientDir, "python3", args...)
	cmd.Env = append(cmd.Env, "PYTHONPATH="+c.path(pythonClientDir, "packages"))
	return cmd
}

// JavaScriptClient returns a command that runs Node with the official Kubernetes client, which a script gets by require.
func (c Cache) JavaScriptClient(ctx context.Context, args ...string) *exec.Cmd {
	cmd := c.runtimeCommand(ctx, javaScriptClientDir, "node", args...)
	cmd.Env = append(cmd.Env, "NODE_PATH="+c.path(javaScriptClientDir, "packages", "node_modules"))
	return cmd
}

// runtimeCommand prefers the runtime that was installed into a client's directory to the one on PATH.
func (c Cache) runtimeCommand(ctx context.Context, dir, program string, args ...string) *exec.Cmd {
	bin := c.path(dir, "runtime", "bin")
	if own := c.path(dir, "runtime", "bin", program); exists(own) {
		program = own
	}
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "PATH="+bin+":"+os.Getenv("PATH"))
	return cmd
}

func (c Cache) missingClients() []tool {
	client := func(name, source, dir string, r runtime, install func(into string) []string) tool {
		return tool{name, source, exists(c.path(dir, "packages")), func(ctx context.Context) error {
			if err := errors.Join(os.RemoveAll(c.path(dir)), os.Mkdir(c.path(dir), 0o755)); err != nil {
				return err
			}
			if err := c.ensureRuntime(ctx, dir, r); err != nil {
				return err
			}
			line := install(c.path(dir, "partial"))
			if _, err := output(c.runtimeCommand(ctx, dir, line[0], line[1:]...)); err != nil {
				return err
			}
			return os.Rename(c.path(dir, "partial"), c.path(dir, "packages"))
		}}
	}
	return slices.DeleteFunc([]tool{
		client("the Python clients", "PyPI's "+pythonClient+" and "+sandboxClient, pythonClientDir, python, func(into string) []string {
			return []string{"python3", "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--target", into, pythonClient, sandboxClient}
		}),
		client("the JavaScript client", "npm's "+javaScriptClient, javaScriptClientDir, node, func(into string) []string {
			return []string{"npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", into, javaScriptClient}
		}),
	}, func(t tool) bool { return t.present })
}

// ensureRuntime installs the runtime from conda-forge, unless the one on PATH is new enough.
func (c Cache) ensureRuntime(ctx context.Context, dir string, r runtime) error {
	if exec.CommandContext(ctx, r.program, r.check...).Run() == nil {
		return nil
	}
	if !onPath("micromamba") {
		return errors.New("the clients need Python 3.11 with pip and Node 22.19 with npm, or later ones; put them or micromamba on PATH")
	}
	defer os.RemoveAll(c.path("conda"))
	_, err := output(exec.CommandContext(ctx, "micromamba", append([]string{"create", "--yes", "--quiet",
		"--root-prefix", c.path("conda"), "--prefix", c.path(dir, "runtime"), "--override-channels", "--channel", "conda-forge"}, r.packages...)...))
	return err
}

// CheckClients returns an error if the Python or the JavaScript client is missing.
func (c Cache) CheckClients() error {
	if len(c.missingClients()) > 0 {
		return errors.New("missing: the Kubernetes clients for Python and JavaScript; `torpor-lab install` gets them")
	}
	return nil
}

// InstallClients installs the clients that are missing.
func (c Cache) InstallClients(ctx context.Context, out io.Writer) error {
	return c.install(ctx, out, c.missingClients())
}
