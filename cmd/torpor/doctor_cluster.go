package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/deploy"
	"github.com/torpor/torpor/snapshot"
)

const doctorRepository = "torpor-doctor"

func (d *doctor) checkCluster(ctx context.Context) {
	const credentials = "as an administrator, write `torpor kubeconfig` to the file that KUBECONFIG names"
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	client, err := d.client()
	if err != nil {
		d.fail("api server", err, credentials)
		return
	}
	needed, optional, err := d.lacking(ctx, client)
	if err != nil {
		d.fail("api server", err, "check that this host reaches the kubeconfig's server; for new credentials, "+credentials)
		return
	}
	d.pass("api server", "it answers, and knows the credentials")
	const apply = "apply the manifests with `kubectl apply -k`; then, "
	switch everything, _ := may(ctx, client, authorizationv1.ResourceAttributes{Verb: "*", Group: "*", Resource: "*"}); {
	case len(needed) > 0:
		d.fail("permissions", errors.New("the node may not "+strings.Join(needed, ", ")), apply+credentials)
	case len(optional) > 0:
		d.doubt("permissions", errors.New("in some or all namespaces, the node may not "+strings.Join(optional, ", ")), "bind the role "+deploy.ContentsRole+" in each namespace that has VMs")
	case everything:
		d.doubt("permissions", errors.New("the node's credentials are an administrator's"), apply+credentials)
	default:
		d.pass("permissions", "the node has all that it needs")
	}

	home, err := d.openHome()
	if system, unread := client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{}); err == nil && unread == nil {
		err = home.checkCluster(string(system.UID))
	}
	if err != nil {
		d.fail("state directory", err, "use the name and the cluster that its VMs belong to")
	}
}

// lacking lists the rights of the shipped roles that the node does not have.
func (d *doctor) lacking(ctx context.Context, client kubernetes.Interface) (needed, optional []string, err error) {
	rights, err := deploy.Rights()
	for _, right := range rights {
		if right.Namespace == accountNamespace {
			right.Namespace = d.leaseNamespace
		}
		text := strings.TrimSuffix(right.Verb+" "+strings.TrimSuffix(right.Resource+"/"+right.Subresource, "/")+" in "+right.Namespace, " in ")
		switch allowed, err := may(ctx, client, right.ResourceAttributes); {
		case err != nil:
			return nil, nil, err
		case allowed:
		case right.Role == deploy.ContentsRole:
			optional = append(optional, text)
		default:
			needed = append(needed, text)
		}
	}
	return needed, optional, err
}

func may(ctx context.Context, client kubernetes.Interface, what authorizationv1.ResourceAttributes) (bool, error) {
	review, err := client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx,
		&authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &what}}, metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}

// checkRegistry moves a small snapshot as the node would, under a tag of its own.
func (d *doctor) checkRegistry(ctx context.Context) {
	if d.remote == nil {
		d.doubt("registry", errors.New("none is set, so a hibernated VM has only its copy on this node"), "set OCI_REGISTRY; cocoon-operator needs one")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	remote, content := d.remote.At("check-"+strings.ToLower(rand.Text())), []byte(rand.Text())
	sent, fetched := filepath.Join(d.scratch, "sent"), filepath.Join(d.scratch, "fetched")
	err := errors.Join(os.Mkdir(sent, 0o700), os.WriteFile(filepath.Join(sent, "disk"), content, 0o600))
	if err == nil {
		_, err = snapshot.Commit(sent, doctorRepository, []byte("{}"), []string{"disk"})
	}
	var stored snapshot.Stored
	if err == nil {
		stored, err = remote.Push(ctx, doctorRepository, sent, snapshot.Lineage{})
	}
	if err != nil {
		d.fail("registry push", err, "check OCI_REGISTRY; log in as root with `docker login` or `crane auth login`; name a private authority in TORPOR_REGISTRY_CA, or a host without TLS in TORPOR_INSECURE_REGISTRIES")
		return
	}
	d.pass("registry push", "%s", remote.Reference(doctorRepository))

	err = remote.Pull(ctx, doctorRepository, stored, fetched)
	if got, _ := os.ReadFile(filepath.Join(fetched, "disk")); err != nil || !bytes.Equal(got, content) {
		d.fail("registry pull", errors.Join(errors.New("what was pushed does not come back"), err), "let the node's credentials pull, and let this host reach the storage that the registry redirects to")
	} else {
		d.pass("registry pull", "what was pushed comes back")
	}

	byTag, err := remote.DeletesByTag(ctx, doctorRepository)
	removeErr := remote.Remove(ctx, doctorRepository)
	switch err = errors.Join(err, removeErr); {
	case removeErr != nil:
		d.fail("registry delete", err, "let the node's credentials delete, and turn off immutable tags")
	case err != nil || !byTag:
		d.doubt("registry delete", errors.Join(errors.New("it does not delete by tag, which cocoon-operator needs"), err),
			"let the node's credentials delete; for Distribution, use version 3 with storage.delete.enabled")
	default:
		d.pass("registry delete", "it deletes by tag")
	}
	if d.registry.KeyFile == "" {
		d.doubt("encryption", errors.New("whoever can read the registry can read guests' memory"),
			fmt.Sprintf("run `umask 077; openssl rand -hex 32 >%s/keys`, copy that to every node, and name it in TORPOR_SNAPSHOT_KEY_FILE", filepath.Dir(defaultEnvFile)))
	}
}
