// Package keys provides the keys that encrypt snapshots: from a file, or from the cluster's Secret and the node's copy of that.
package keys

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/snapshot"
)

const (
	// SecretName is the Secret that has a key file under the key secretField.
	SecretName, secretField = "torpor-snapshot-keys", "keys"
	maxFile                 = 64 << 10
	// A node reads the Secret this often, and waits this long for it.
	period, timeout = 10 * time.Second, 15 * time.Second
	// In the node's copy, this line comes between the Secret's text and the keys that an earlier Secret had.
	earlierMark = "\n# The Secret has been replaced by one without these keys.\n"
)

// ErrExposed marks a key file that is refused for its mode.
var ErrExposed = errors.New("others can read it")

// ReadFile returns the text of a key file that only its owner can read.
func ReadFile(path string) (string, error) {
	text, err := textfile.Read(path, maxFile)
	if err != nil {
		return "", fmt.Errorf("the key file: %w", err)
	}
	if _, err := snapshot.KeyIDs(text); err != nil {
		return "", fmt.Errorf("the key file %s: %w", path, err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode()&0o077 != 0 {
		return "", fmt.Errorf("the key file %s is refused, because %w; run `chmod 600` on it", path, ErrExposed)
	}
	return text, nil
}

// Shared is the cluster's keys as one host has them.
type Shared struct {
	// Client is called only when the API server is needed.
	Client    func() (kubernetes.Interface, error)
	Namespace string
	// Copy is the path of the node's copy, which lets it push and pull without the API server.
	Copy string
}

// Read returns the text of the node's copy, or else of the Secret. The error is snapshot.ErrNoKey if it is known
// that the node has been given no key.
func (s Shared) Read(ctx context.Context) (string, error) {
	if text, err := ReadFile(s.Copy); !errors.Is(err, os.ErrNotExist) {
		return text, err
	}
	return s.Fetch(ctx)
}

// Fetch returns the text of the Secret.
func (s Shared) Fetch(ctx context.Context) (string, error) {
	client, err := s.Client()
	if err != nil {
		return "", fmt.Errorf("%w, and no cluster to get one from; set --snapshot-key-file or %w", snapshot.ErrNoKey, err)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	secret, err := client.CoreV1().Secrets(s.Namespace).Get(ctx, SecretName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) || apierrors.IsForbidden(err) {
		return "", fmt.Errorf("%w: %s; as an administrator, apply the manifests and run `torpor kubeconfig NODE`", snapshot.ErrNoKey, err.Error())
	} else if err != nil {
		return "", fmt.Errorf("read the Secret %s: %w", SecretName, err)
	}
	text, err := textfile.Decode(bytes.NewReader(secret.Data[secretField]), maxFile)
	if err == nil {
		_, err = snapshot.KeyIDs(text)
	}
	if err != nil {
		return "", fmt.Errorf("the field %s of the Secret %s/%s: %w", secretField, s.Namespace, SecretName, err)
	}
	// A node's copy may have been put back as the Secret.
	return strings.ReplaceAll(text, earlierMark, "\n"), nil
}

// Follow keeps the node's copy up to date until ctx ends. The copy stays as it is while the Secret is missing or invalid.
func (s Shared) Follow(ctx context.Context, log *slog.Logger) {
	for reported := ""; ctx.Err() == nil; wait.For(ctx, period) {
		problem := ""
		if err := s.update(ctx); err != nil && ctx.Err() == nil {
			problem = err.Error()
		}
		if problem != "" && reported == "" {
			log.Warn("cannot update the node's copy of the snapshot keys", "error", problem)
		}
		reported = problem
	}
}

func (s Shared) update(ctx context.Context) error {
	secret, err := s.Fetch(ctx)
	if err != nil {
		return err
	}
	had, _ := textfile.Read(s.Copy, 2*maxFile) // A copy that cannot be read is written anew.
	merged := merge(had, secret)
	if now, _ := ReadFile(s.Copy); now == merged { // Likewise one that is refused.
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(s.Copy), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(s.Copy, []byte(merged))
}

// merge returns the node's next copy. An edit of the Secret may remove any key but the one that the node pushes with.
// A Secret without that one was lost, overwritten or restored from an old backup. So the node goes on reading with
// the keys that it had, until the Secret has them again.
func merge(had, secret string) string {
	last, earlier, _ := strings.Cut(had, earlierMark)
	if all := keysNotIn("", last); len(all) > 0 && len(keysNotIn(secret, all[0])) > 0 {
		earlier = last + "\n" + earlier
	}
	if lines := keysNotIn(secret, earlier); len(lines) > 0 {
		return secret + earlierMark + strings.Join(lines, "\n") + "\n"
	}
	return secret
}

// keysNotIn returns the lines of one key file that have a key which another lacks.
func keysNotIn(other, text string) (lines []string) {
	seen, _ := snapshot.KeyIDs(other) // An empty file has no keys.
	for line := range strings.SplitSeq(text, "\n") {
		if ids, err := snapshot.KeyIDs(line); err == nil && ids[0] != "" && !slices.Contains(seen, ids[0]) {
			lines, seen = append(lines, line), append(seen, ids[0])
		}
	}
	return lines
}

// HasEarlier reports whether the text of a node's copy has keys that the Secret has lost.
func HasEarlier(text string) bool { return strings.Contains(text, earlierMark) }
