package tools

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
)

const (
	kubernetesSeries  = "1.34"
	kubernetesRelease = "https://dl.k8s.io/release/v" + kubernetesSeries + ".1/bin/linux/amd64"
	// maxDownload is ten times the size of the API server.
	maxDownload = 1 << 30
)

// kubernetesPrograms come from one source as a set, so their versions match.
var kubernetesPrograms = []string{"kube-apiserver", "kube-scheduler", "kube-controller-manager", "kube-proxy", "kubectl"}

func kubernetesSource() string {
	if onPath("micromamba") {
		return "conda-forge"
	}
	return kubernetesRelease + " (checksums verified)"
}

func (c Cache) installKubernetes(ctx context.Context) error {
	if !onPath("micromamba") {
		return c.downloadKubernetes(ctx, kubernetesRelease)
	}
	return c.installFromConda(ctx, "kubernetes", kubernetesPrograms, "kubernetes-server="+kubernetesSeries, "kubernetes-client="+kubernetesSeries)
}

// coreDNSModule is compiled where there is no micromamba.
const coreDNSModule = "github.com/coredns/coredns@v1.14.7"

func coreDNSSource() string {
	if onPath("micromamba") {
		return "conda-forge"
	}
	return coreDNSModule + " (compiled here)"
}

func (c Cache) installCoreDNS(ctx context.Context) error {
	if !onPath("micromamba") {
		return c.goInstall(ctx, coreDNSModule)
	}
	return c.installFromConda(ctx, "coredns", []string{"coredns"}, "coredns")
}

// installFromConda puts packages into the cache's directory dir, and links their programs.
func (c Cache) installFromConda(ctx context.Context, dir string, programs []string, packages ...string) error {
	prefix := c.path(dir)
	defer os.RemoveAll(c.path("conda"))
	if err := os.RemoveAll(prefix); err != nil {
		return err
	}
	_, err := output(exec.CommandContext(ctx, "micromamba", append([]string{"create", "--yes", "--quiet",
		"--root-prefix", c.path("conda"), "--prefix", prefix, "--override-channels", "--channel", "conda-forge"}, packages...)...))
	if err != nil {
		return err
	}
	for _, program := range programs {
		err = errors.Join(err, c.link(program, c.path(dir, "bin", program)))
	}
	return err
}

func (c Cache) downloadKubernetes(ctx context.Context, release string) error {
	for _, program := range kubernetesPrograms {
		if err := downloadVerified(ctx, release+"/"+program, c.path("bin", program)); err != nil {
			return err
		}
	}
	return nil
}

// downloadVerified puts the program at path only if it matches its published checksum.
func downloadVerified(ctx context.Context, url, path string) error {
	var published strings.Builder
	if err := get(ctx, url+".sha256", &published); err != nil {
		return err
	}
	f, err := os.OpenFile(path+".partial", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	sum := sha256.New()
	if err := errors.Join(get(ctx, url, io.MultiWriter(f, sum)), f.Close()); err != nil {
		return err
	}
	got := hex.EncodeToString(sum.Sum(nil))
	if want := strings.Fields(published.String()); len(want) == 0 || !strings.EqualFold(want[0], got) {
		return fmt.Errorf("%s has the checksum %s, but %.80q is published", url, got, published.String())
	}
	return os.Rename(f.Name(), path)
}

func get(ctx context.Context, url string, into io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("get %s: %s", url, response.Status)
	}
	_, err = io.Copy(into, io.LimitReader(response.Body, maxDownload))
	return err
}
