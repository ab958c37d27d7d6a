package conformance

import (
	"archive/tar"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// nmeter prints the time of day with milliseconds, which is all that the tests use that applet for. Debian's busybox lacks it.
const nmeter = `#!/bin/sh
adjtimex | awk '/tv_sec/ {s = $2 % 86400} /tv_usec/ {printf "%02d:%02d:%02d.%03d\n", s / 3600, s / 60 % 60, s % 60, $2 / 1000}'
`

// curl fetches its last argument, which is all that the tests need of that program.
const curl = `#!/bin/sh
for url; do :; done
exec wget -qO- "$url"
`

// suiteFile returns the content of a file that `make upstream-suite` has made.
func suiteFile(r *rig.Rig, name string) string {
	return string(testenv.Value(os.ReadFile(filepath.Join(*suite, name)))(r))
}

// pushStandIns pushes a stand-in for each image that the tests pull, since the lab has no route to the real ones.
// They hold the distribution's busybox, and the tests' own programs. Those of agnhost and dnsutils also get the
// files in tools, and that of busybox the files in more. It returns a file for KUBE_TEST_REPO_LIST.
func pushStandIns(r *rig.Rig, tools []rig.File, more ...rig.File) string {
	const registry = rig.Registry + "/upstream"
	link := func(path, target string) rig.File {
		return rig.File{Header: tar.Header{Name: path, Typeflag: tar.TypeSymlink, Linkname: target}}
	}
	shell := func(script string) []string {
		return []string{"/bin/sh", "-c", "trap 'exit 0' TERM; " + script + " & wait"}
	}
	idle := v1.Config{Entrypoint: shell("sleep 999999"), User: "65535:65535"}
	web := v1.Config{Cmd: shell("httpd -f -p 80 -h /www")}
	page := rig.Text("www/index.html", "It works!\n")

	r.PushImage(registry+"/busybox:1.37.0-1", v1.Config{Cmd: []string{"sh"}}, append(more, rig.Text("bin/nmeter", nmeter))...)
	r.PushImage(registry+"/pause:3.10.1", idle)
	r.PushImage(registry+"/nginx:1.14-4", web, page)
	r.PushImage(registry+"/httpd:2.4.38-4", web, page)
	r.PushImage(registry+"/nonewprivs:1.3", v1.Config{Cmd: []string{"nnp"}},
		rig.File{Header: tar.Header{Name: "usr/local/bin/nnp", Mode: 0o6755}, Content: suiteFile(r, "nonewprivs")})
	r.PushImage(registry+"/agnhost:2.56", v1.Config{Entrypoint: []string{"/agnhost"}, Cmd: []string{"pause"}}, append([]rig.File{
		rig.Text("agnhost", suiteFile(r, "agnhost")), link("agnhost-2", "agnhost"), rig.Text("bin/nmeter", nmeter), rig.Text("bin/curl", curl),
		rig.Text("localhost.crt", suiteFile(r, "localhost.crt")), rig.Text("localhost.key", suiteFile(r, "localhost.key")),
		rig.Text("etc/passwd", "root:x:0:0::/root:/bin/sh\nuser-defined-in-image:x:1000:1000::/:/bin/sh\n"),
		rig.Text("etc/group", "root:x:0:\nuser-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image\n"),
	}, tools...)...)
	r.PushImage(registry+"/jessie-dnsutils:1.7", v1.Config{Cmd: []string{"sh"}}, tools...)

	list := filepath.Join(r.TempDir(), "registries.yaml")
	testenv.Must(r, os.WriteFile(list, fmt.Appendf(nil, "promoterE2eRegistry: %s\ngcRegistry: %[1]s\ninvalidRegistry: %[1]s/invalid\n", registry), 0o600))
	return list
}

// bashAsShell returns this machine's bash as the sh on PATH, with its libraries. The shell of Debian's busybox drops
// variables with a dash in their name, which two tests look for. It remains /bin/sh, whose error message another test looks for.
func bashAsShell(r *rig.Rig) []rig.File {
	return withLibraries(r, map[string]string{"usr/bin/sh": "/bin/bash"})
}

// networkTools returns this machine's programs that the tests of DNS and Services run in their pods, where busybox's would not do.
func networkTools(r *rig.Rig) []rig.File {
	programs := map[string]string{}
	for name, from := range map[string]string{"dig": "dig", "getent": "getent", "curl": "curl", "nc": "nc.openbsd"} {
		path, err := exec.LookPath(from)
		if err != nil {
			testenv.Require(r, fmt.Errorf("missing: %s; Debian has these in bind9-dnsutils, curl and netcat-openbsd", from))
		}
		programs["usr/bin/"+name] = path
	}
	// Busybox's own shell would run its applets in place of these programs.
	programs["bin/sh"] = "/bin/bash"
	return withLibraries(r, programs)
}

// withLibraries returns programs of this machine, by their paths in an image, and the libraries that they need.
func withLibraries(r *rig.Rig, programs map[string]string) (files []rig.File) {
	paths := maps.Clone(programs)
	for _, program := range programs {
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(r.Run("ldd", program), -1) {
			paths[library] = library
		}
	}
	for _, path := range slices.Sorted(maps.Keys(paths)) {
		files = append(files, rig.Text(path, string(testenv.Value(os.ReadFile(paths[path]))(r))))
	}
	return files
}
