package spec

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/torpor/torpor/snapshot"
)

// separator joins a VM's name to what the node adds to it. No pod may use it in a name.
const separator = "__"

// CheckName says why a pod cannot give its VM this name.
func CheckName(name string) error {
	if strings.Contains(name, separator) {
		return fmt.Errorf("%.160q has %q, which only the node puts in names", name, separator)
	}
	return snapshot.CheckName(name)
}

// Name is what a pod calls its VM. The same name in another namespace is another VM.
type Name struct{ Namespace, VM string }

// Repositories lists the registry repositories that the VM may use, in order of preference. Any
// namespace may take the first. Only namespaces of this name can take the second, and only this one the last.
func (n Name) Repositories(namespaceUID string) []string {
	withUID := Name{fmt.Sprintf("%s%s%.4x", n.Namespace, separator, sha256.Sum256([]byte(namespaceUID))), n.VM}
	return []string{n.VM, n.withNamespace(), withUID.withNamespace()}
}

func (n Name) withNamespace() string {
	if long := n.VM + separator + n.Namespace; len(long) <= snapshot.MaxName {
		return long
	}
	return fmt.Sprintf("%s%s%.16x", shorten(n.VM, snapshot.MaxName-34), separator, sha256.Sum256([]byte(n.Namespace+"/"+n.VM)))
}

// LostName is the name under which a VM is kept once its own has gone on without it.
func LostName(name, id string) string {
	return fmt.Sprintf("%s%slost-%.8s", shorten(name, snapshot.MaxName-15), separator, id)
}

// DisplacedName is the name under which a VM is served while another VM on the node has its own.
func DisplacedName(name, id string) string {
	return fmt.Sprintf("%s%searlier-%.8s", name, separator, id)
}

func shorten(name string, most int) string {
	return strings.TrimRight(name[:min(len(name), most)], "-._")
}
