package podconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
)

// capabilities lists Linux's capabilities in the order of their numbers.
var capabilities = strings.Fields(`CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
	NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN
	SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG
	WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE`)

// unprivilegedCapabilities are those that container runtimes give a container which is not privileged.
var unprivilegedCapabilities = []corev1.Capability{
	"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP",
	"NET_BIND_SERVICE", "NET_RAW", "SYS_CHROOT", "MKNOD", "AUDIT_WRITE", "SETFCAP",
}

// Workload returns how a container's command is to run. It leaves out the command line and the environment, which may
// need values from the cluster.
func Workload(pod *corev1.Pod, of Container, dns DNS, address netip.Addr) (guest.Workload, error) {
	c := of.Container
	w := guest.Workload{
		Dir:            c.WorkingDir,
		Restart:        of.restartPolicy(pod),
		RestartRules:   of.restartRules(),
		Resources:      of.resources(pod),
		StartupProbe:   c.StartupProbe != nil,
		Stdin:          c.Stdin,
		StdinOnce:      c.StdinOnce,
		TTY:            c.TTY,
		MessageFile:    c.TerminationMessagePath,
		MessageFromLog: c.TerminationMessagePolicy == corev1.TerminationMessageFallbackToLogsOnError,
	}
	var nameErr, limitErr, startErr, stopErr error
	for _, variable := range c.Env {
		if from := variable.ValueFrom; from != nil && from.FileKeyRef != nil {
			ref := from.FileKeyRef
			w.EnvFiles = append(w.EnvFiles, guest.EnvFile{Name: variable.Name, Volume: ref.VolumeName, Path: ref.Path, Key: ref.Key, Optional: isSet(ref.Optional)})
		}
	}
	w.User, w.Group = userOf(pod, c)
	w.Hostname, nameErr = dns.Hostname(pod)
	w.Security, limitErr = securityOf(pod, c)
	if life := c.Lifecycle; life != nil {
		w.PostStart, startErr = hookOf(life.PostStart, c, address)
		w.PreStop, stopErr = hookOf(life.PreStop, c, address)
		w.StopSignal = string(ptr.Deref(life.StopSignal, ""))
	}
	return w, errors.Join(nameErr, limitErr, wrap("postStart", startErr), wrap("preStop", stopErr))
}

// containerSecurity returns the container's security context, with the pod's user and group as defaults.
func containerSecurity(pod *corev1.Pod, c *corev1.Container) corev1.SecurityContext {
	ofContainer := *cmp.Or(c.SecurityContext, &corev1.SecurityContext{})
	if ofPod := pod.Spec.SecurityContext; ofPod != nil {
		ofContainer.RunAsUser = cmp.Or(ofContainer.RunAsUser, ofPod.RunAsUser)
		ofContainer.RunAsGroup = cmp.Or(ofContainer.RunAsGroup, ofPod.RunAsGroup)
		ofContainer.RunAsNonRoot = cmp.Or(ofContainer.RunAsNonRoot, ofPod.RunAsNonRoot)
	}
	return ofContainer
}

func userOf(pod *corev1.Pod, c *corev1.Container) (user, group string) {
	text := func(id *int64) string {
		if id == nil {
			return ""
		}
		return strconv.FormatInt(*id, 10)
	}
	s := containerSecurity(pod, c)
	return text(s.RunAsUser), text(s.RunAsGroup)
}

func securityOf(pod *corev1.Pod, c *corev1.Container) (guest.Security, error) {
	ofContainer := containerSecurity(pod, c)
	ofPod := cmp.Or(pod.Spec.SecurityContext, &corev1.PodSecurityContext{})
	limits := guest.Security{
		NonRoot:      isSet(ofContainer.RunAsNonRoot),
		ReadOnlyRoot: isSet(ofContainer.ReadOnlyRootFilesystem),
		NoEscalation: !ptr.Deref(ofContainer.AllowPrivilegeEscalation, true),
		OnlyGroups:   ptr.Deref(ofPod.SupplementalGroupsPolicy, "") == corev1.SupplementalGroupsPolicyStrict,
	}
	if ofPod.FSGroup != nil {
		limits.Groups = append(limits.Groups, uint32(*ofPod.FSGroup))
	}
	for _, group := range ofPod.SupplementalGroups {
		limits.Groups = append(limits.Groups, uint32(group))
	}
	for _, sysctl := range ofPod.Sysctls {
		if limits.Sysctls == nil {
			limits.Sysctls = map[string]string{}
		}
		// A sysctl's name may use dots or slashes as separators, and the first of them in the name says which.
		name := sysctl.Name
		if n := strings.IndexAny(name, "./"); n >= 0 && name[n] == '.' {
			name = strings.NewReplacer(".", "/", "/", ".").Replace(name)
		}
		limits.Sysctls[name] = sysctl.Value
	}
	var err error
	limits.Dropped, err = droppedBy(ofContainer)
	return limits, err
}

// droppedBy returns the capabilities that a container must not have. The VM is the boundary, so a
// container has all that it does not drop, unless it says that it is not privileged.
func droppedBy(s corev1.SecurityContext) (dropped uint64, err error) {
	if isSet(s.Privileged) {
		return 0, nil
	}
	asked := ptr.Deref(s.Capabilities, corev1.Capabilities{})
	dropped, dropErr := bitsOf(asked.Drop)
	added, addErr := bitsOf(asked.Add)
	if added != allCapabilities {
		if s.Privileged != nil {
			usual, _ := bitsOf(unprivilegedCapabilities) // They are all valid.
			dropped |= ^usual
		}
		dropped &^= added
	}
	return dropped, errors.Join(dropErr, addErr)
}

const allCapabilities = ^uint64(0)

func bitsOf(names []corev1.Capability) (bits uint64, err error) {
	for _, name := range names {
		plain := strings.TrimPrefix(strings.ToUpper(string(name)), "CAP_")
		if n := slices.Index(capabilities, plain); n >= 0 {
			bits |= 1 << n
		} else if plain == "ALL" {
			bits = allCapabilities
		} else {
			return 0, fmt.Errorf("capabilities: %.40q is not a Linux capability; correct or remove it", name)
		}
	}
	return bits, nil
}

func hookOf(from *corev1.LifecycleHandler, c *corev1.Container, address netip.Addr) (*guest.Hook, error) {
	if from == nil {
		return nil, nil
	}
	if from.Sleep != nil {
		return &guest.Hook{Sleep: Seconds(from.Sleep.Seconds)}, nil
	}
	if from.Exec == nil && from.HTTPGet == nil {
		return &guest.Hook{Failure: "only exec, sleep and httpGet hooks can run, as on a kubelet"}, nil
	}
	check, err := checkOf(corev1.ProbeHandler{Exec: from.Exec, HTTPGet: from.HTTPGet}, c)
	if err != nil || len(check.Args) > 0 {
		return &guest.Hook{Args: check.Args}, err
	}
	request, err := check.Request(context.Background(), address)
	if err != nil {
		return nil, err
	}
	var text strings.Builder
	err = request.Write(&text)
	return &guest.Hook{Address: request.URL.Host, Request: text.String(), TLS: check.Protocol == probe.HTTPS}, err
}
