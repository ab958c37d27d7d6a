package identity

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	kubeconfig "k8s.io/client-go/tools/clientcmd/api"

	"github.com/torpor/torpor/deploy"
)

// NodeLabel is on every object that Issue makes, with the node's name.
const NodeLabel = "torpor.vm/node-name"

// Grant says which node may join.
type Grant struct {
	Node string
	// LeaseNamespace has the VMs' Leases and the snapshot keys.
	LeaseNamespace string
	// ValidFor is the life of the bootstrap token.
	ValidFor time.Duration
}

// Check says why the cluster is not ready for the node. The client must be an administrator's.
func (g Grant) Check(ctx context.Context, client kubernetes.Interface) error {
	// Without the policies, the roles would let a node edit every pod.
	for _, name := range deploy.Policies {
		if _, err := client.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Get(ctx, name, metav1.GetOptions{}); err != nil {
			return fmt.Errorf("%w; apply the manifests with kubectl apply -k, as an administrator", err)
		}
	}
	node, err := client.CoreV1().Nodes().Get(ctx, g.Node, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err == nil && node.Labels["type"] != "virtual-kubelet":
		return fmt.Errorf("the Node %s is a kubelet's; give Torpor's node another name, also on the same host", g.Node)
	default:
		return err
	}
}

// Issue gives the node its roles, and returns a kubeconfig with which it joins the server. That ends the rights of any
// earlier token for the node. The client must be an administrator's.
func (g Grant) Issue(ctx context.Context, client kubernetes.Interface, server *rest.Config) ([]byte, error) {
	random := strings.ToLower(rand.Text())
	id, secret := random[:6], random[6:22]
	_, err := client.CoreV1().Secrets(metav1.NamespaceSystem).Create(ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "bootstrap-token-" + id, Labels: map[string]string{NodeLabel: g.Node}},
		Type:       corev1.SecretTypeBootstrapToken,
		StringData: map[string]string{
			"token-id": id, "token-secret": secret, "usage-bootstrap-authentication": "true",
			"expiration": time.Now().Add(g.ValidFor).UTC().Format(time.RFC3339), "description": "Torpor's node " + g.Node + " joins with this.",
		},
	}, metav1.CreateOptions{})
	if err == nil {
		err = g.bind(ctx, client, "system:bootstrap:"+id)
	}
	if err != nil {
		return nil, err
	}
	return writeKubeconfig(server, &kubeconfig.AuthInfo{Token: id + "." + secret, Impersonate: nodePrefix + g.Node, ImpersonateGroups: []string{nodesGroup}})
}

// bind names the node as a user, because its only group is that of all kubelets.
func (g Grant) bind(ctx context.Context, client kubernetes.Interface, tokenUser string) (err error) {
	api, options := client.RbacV1(), metav1.ApplyOptions{FieldManager: "torpor", Force: true}
	labels, node, editor := map[string]string{NodeLabel: g.Node}, nodePrefix+g.Node, editorPrefix+g.Node
	name := func(purpose string) string { return "torpor:" + purpose + ":" + g.Node }
	roleRef := func(role string) *rbac.RoleRefApplyConfiguration {
		return rbac.RoleRef().WithAPIGroup(rbacv1.GroupName).WithKind("ClusterRole").WithName(role)
	}
	user := func(name string) *rbac.SubjectApplyConfiguration {
		return rbac.Subject().WithAPIGroup(rbacv1.GroupName).WithKind(rbacv1.UserKind).WithName(name)
	}
	bind := func(purpose, role string, users ...*rbac.SubjectApplyConfiguration) {
		_, failed := api.ClusterRoleBindings().Apply(ctx, rbac.ClusterRoleBinding(name(purpose)).WithLabels(labels).WithRoleRef(roleRef(role)).WithSubjects(users...), options)
		err = errors.Join(err, failed)
	}
	// impersonation makes a role that may act as the given users and groups, and returns its name.
	impersonation := func(purpose string, whom ...[2]string) string {
		role := rbac.ClusterRole(name(purpose)).WithLabels(labels)
		for _, one := range whom {
			role.WithRules(rbac.PolicyRule().WithAPIGroups("").WithVerbs("impersonate").WithResources(one[0]).WithResourceNames(one[1]))
		}
		_, failed := api.ClusterRoles().Apply(ctx, role, options)
		err = errors.Join(err, failed)
		return name(purpose)
	}

	bind("node", deploy.NodeRole, user(node))
	bind("kube-proxy", "system:node-proxier", user(node))
	bind("editor", deploy.EditorRole, user(editor))
	bind("as-editor", impersonation("as-editor", [2]string{"users", editor}), user(node), user(tokenUser))
	bind("as-node", impersonation("as-node", [2]string{"users", node}, [2]string{"groups", nodesGroup}), user(tokenUser))
	_, failed := api.RoleBindings(g.LeaseNamespace).Apply(ctx, rbac.RoleBinding(name("vms"), g.LeaseNamespace).WithLabels(labels).WithRoleRef(roleRef(deploy.VMsRole)).WithSubjects(user(node)), options)
	return errors.Join(err, failed)
}
