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
	core "k8s.io/client-go/applyconfigurations/core/v1"
	meta "k8s.io/client-go/applyconfigurations/meta/v1"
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
func (g Grant) bind(ctx context.Context, client kubernetes.Interface, tokenUser string) error {
	api, options, labels := client.RbacV1(), metav1.ApplyOptions{FieldManager: "torpor", Force: true}, map[string]string{NodeLabel: g.Node}
	account, err := client.CoreV1().ServiceAccounts(g.LeaseNamespace).Apply(ctx,
		core.ServiceAccount(EditorAccount(g.Node), g.LeaseNamespace).WithLabels(labels).WithAutomountServiceAccountToken(false), options)
	if err != nil {
		return err
	}
	type subject = *rbac.SubjectApplyConfiguration
	user := func(name string) subject {
		return rbac.Subject().WithAPIGroup(rbacv1.GroupName).WithKind(rbacv1.UserKind).WithName(name)
	}
	node, token := user(nodePrefix+g.Node), user(tokenUser)
	editor := rbac.Subject().WithKind(rbacv1.ServiceAccountKind).WithNamespace(g.LeaseNamespace).WithName(account.Name)

	name := func(purpose string) string { return "torpor:" + purpose + ":" + g.Node }
	rule := func(verb, resource, name string) *rbac.PolicyRuleApplyConfiguration {
		return rbac.PolicyRule().WithAPIGroups("").WithVerbs(verb).WithResources(resource).WithResourceNames(name)
	}
	role := func(purpose string, rules ...*rbac.PolicyRuleApplyConfiguration) string {
		_, failed := api.ClusterRoles().Apply(ctx, rbac.ClusterRole(name(purpose)).WithLabels(labels).WithRules(rules...), options)
		err = errors.Join(err, failed)
		return name(purpose)
	}
	roleRef := func(role string) *rbac.RoleRefApplyConfiguration {
		return rbac.RoleRef().WithAPIGroup(rbacv1.GroupName).WithKind("ClusterRole").WithName(role)
	}
	inCluster := func(purpose, role string, to ...subject) {
		_, failed := api.ClusterRoleBindings().Apply(ctx, rbac.ClusterRoleBinding(name(purpose)).WithLabels(labels).WithRoleRef(roleRef(role)).WithSubjects(to...), options)
		err = errors.Join(err, failed)
	}
	// The policy for Leases does not hold an editor whose account is gone, so these bindings go with the account.
	owner := meta.OwnerReference().WithAPIVersion("v1").WithKind(rbacv1.ServiceAccountKind).WithName(account.Name).WithUID(account.UID)
	inNamespace := func(purpose, role string, to ...subject) {
		binding := rbac.RoleBinding(name(purpose), g.LeaseNamespace).WithLabels(labels).WithOwnerReferences(owner).WithRoleRef(roleRef(role)).WithSubjects(to...)
		_, failed := api.RoleBindings(g.LeaseNamespace).Apply(ctx, binding, options)
		err = errors.Join(err, failed)
	}

	inCluster("as-node", role("as-node", rule("impersonate", "users", *node.Name), rule("impersonate", "groups", nodesGroup)), token)
	inCluster("node", deploy.NodeRole, node)
	inCluster("kube-proxy", "system:node-proxier", node)
	inNamespace("vms", deploy.VMsRole, node)
	inNamespace("permits", role("permits", rule("patch", "serviceaccounts", account.Name)), node)
	inNamespace("as-editor", role("as-editor", rule("impersonate", "serviceaccounts", account.Name)), node, token)
	inCluster("editor", deploy.EditorRole, editor)
	inNamespace("vm-editor", deploy.VMEditorRole, editor)
	return err
}
