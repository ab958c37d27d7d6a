package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/deploy"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/statedir"
)

func (d *doctor) checkCluster(ctx context.Context) {
	const credentials = "as an administrator, write `torpor kubeconfig` to the file that KUBECONFIG names"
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
	d.checkOwner(ctx, client, len(needed) == 0)
	if len(needed) == 0 {
		d.checkNode(ctx, client)
		d.checkServices(ctx, client)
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
	rights, err := deploy.Rights()
	for _, right := range rights {
		if right.Namespace == config.AccountNamespace {
			right.Namespace = d.LeaseNamespace
		}
		text := right.Verb + " " + strings.TrimSuffix(right.Resource+"/"+right.Subresource, "/")
		if right.Namespace != "" {
			text += " in " + right.Namespace
		}
		allowed, err := may(ctx, client, right.ResourceAttributes)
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
	return needed, optional, err
}

func may(ctx context.Context, client kubernetes.Interface, what authorizationv1.ResourceAttributes) (bool, error) {
	review, err := client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx,
		&authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &what}}, metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}
