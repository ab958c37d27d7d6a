package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/deploy"
	"github.com/torpor/torpor/internal/node/identity"
	"github.com/torpor/torpor/internal/node/statedir"
)

func (d *doctor) checkCluster(ctx context.Context) {
	credentials := fmt.Sprintf("as an administrator, write `torpor kubeconfig %s` to the file that KUBECONFIG names, and restart the daemon", cmp.Or(d.Node.Name, "NODE"))
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	client, err := d.Client()
	if err != nil {
		d.fail("api server", err, credentials)
		return
	}
	needed, optional, err := d.missingRights(ctx, client)
	if err != nil {
		d.fail("api server", err, "check that this host reaches the kubeconfig's server; for new credentials, "+credentials)
		return
	}
	d.pass("api server", "it answers, and knows the credentials")
	const apply = "apply the manifests with `kubectl apply -k`; then, "
	isAdmin, _ := may(ctx, client, authorizationv1.ResourceAttributes{Verb: "*", Group: "*", Resource: "*"})
	switch {
	case len(needed) > 0:
		d.fail("permissions", errors.New("the node may not "+strings.Join(needed, ", ")), apply+credentials)
	case len(optional) > 0:
		d.warn("permissions", errors.New("in some or all namespaces, the node may not "+strings.Join(optional, ", ")), "bind the role "+deploy.ContentsRole+" in each namespace that has VMs")
	case isAdmin:
		d.warn("permissions", errors.New("the node's credentials are an administrator's"), apply+credentials)
	default:
		d.pass("permissions", "the node has all that it needs")
	}
	if own := d.Identity(); own != nil {
		d.checkIdentity(ctx, client, own)
	} else {
		d.warn("identity", errors.New("the node has no identity of its own, so its credentials reach the Secrets of other nodes' pods"), apply+credentials)
	}
	d.checkOwner(ctx, client, len(needed) == 0)
	if len(needed) == 0 {
		d.checkNode(ctx, client)
		d.checkServices(ctx, client)
	}
}

// checkIdentity checks the node's certificates, and that the cluster holds the node to its own pods.
func (d *doctor) checkIdentity(ctx context.Context, client kubernetes.Interface, own *identity.Identity) {
	const check = "identity"
	isKubelet, _ := may(ctx, client, authorizationv1.ResourceAttributes{Verb: "create", Resource: "nodes"})
	getsEveryPod, _ := may(ctx, client, authorizationv1.ResourceAttributes{Verb: "get", Resource: "pods", Namespace: metav1.NamespaceSystem, Name: "torpor-doctor"})
	switch expires := own.Expires(); {
	case !isKubelet:
		d.fail(check, errors.New("the API server gives a kubelet's identity no rights"), "add Node to its --authorization-mode, or give the node other credentials")
	case getsEveryPod:
		d.warn(check, errors.New("the node may get other nodes' pods, so nothing keeps it from taking their VMs"), "upgrade Kubernetes to 1.32 or later, and bind no wider role to nodes")
	case time.Now().After(expires):
		d.warn(check, errors.New("the node has only its bootstrap token"), "start the node before that expires; it gets its certificate within seconds, if the cluster signs kubelets' certificates")
	default:
		d.pass(check, "the node's certificate lasts until %s, and is renewed before that", expires.Format(time.DateOnly))
	}
	if !own.HasServing() && !d.Kubelet.HasFiles() && !own.Expires().IsZero() {
		d.warn("serving certificate", errors.New("the cluster has not issued one, so clients that verify the kubelet port refuse it"),
			"find the request of system:node:"+own.Node+" with `kubectl get csr`, and run `kubectl certificate approve` on it")
	}
}

// checkOwner checks that the state directory has no VMs of another node or cluster.
// If the node lacks rights, that has been reported, and a failure to identify the cluster is not reported again.
func (d *doctor) checkOwner(ctx context.Context, client kubernetes.Interface, hasRights bool) {
	const check, fix = "state directory", "use the name and the cluster that its VMs belong to"
	owner, err := statedir.ReadOwner(d.StateDir, d.Node.Name)
	if err != nil {
		d.fail(check, err, fix)
		return
	}
	system, err := client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		if hasRights {
			d.warn(check, fmt.Errorf("it is not known whether its VMs are this cluster's: %w", err), "run the doctor again")
		}
		return
	}
	if err := owner.CheckCluster(string(system.UID)); err != nil {
		d.fail(check, err, fix)
	}
}

// missingRights lists the rights in the shipped roles that the node's credentials lack.
func (d *doctor) missingRights(ctx context.Context, client kubernetes.Interface) (needed, optional []string, err error) {
	manifest := deploy.RBAC
	if d.Identity() == nil {
		manifest += "---\n" + deploy.OtherCredentials
	}
	editor, editorErr := d.Editor()
	rights, err := deploy.Rights(manifest)
	if err := errors.Join(err, editorErr); err != nil {
		return nil, nil, err
	}
	for _, right := range rights {
		asker := client
		switch right.Role {
		case deploy.VMsRole:
			right.Namespace = d.LeaseNamespace
		case deploy.VMEditorRole:
			asker, right.Namespace = editor, d.LeaseNamespace
		case deploy.EditorRole:
			asker = editor
		}
		text := right.Verb + " " + strings.TrimSuffix(right.Resource+"/"+right.Subresource, "/")
		if right.Namespace != "" {
			text += " in " + right.Namespace
		}
		allowed, err := may(ctx, asker, right.ResourceAttributes)
		switch {
		case err != nil:
			return nil, nil, err
		case allowed:
		case right.Role == deploy.ContentsRole:
			optional = append(optional, text)
		default:
			needed = append(needed, text)
		}
	}
	return needed, optional, nil
}

func may(ctx context.Context, client kubernetes.Interface, what authorizationv1.ResourceAttributes) (bool, error) {
	review, err := client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx,
		&authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &what}}, metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}
