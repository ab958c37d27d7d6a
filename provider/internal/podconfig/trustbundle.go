package podconfig

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
)

// bundleRefresh is how often trust bundles are read again. A kubelet updates a volume about as often.
const bundleRefresh = time.Minute

type trustAnchors struct {
	text    []byte
	refresh time.Time
}

// trustAnchors returns the certificates of the ClusterTrustBundles that a volume selects, each once.
// During an outage, it returns the last that it has read.
func (b builder) trustAnchors(want *corev1.ClusterTrustBundleProjection) ([]byte, error) {
	key := want.String()
	held, has := b.anchors[key]
	if !has || !time.Now().Before(held.refresh) {
		bundles, err := b.listTrustBundles(want)
		if err == nil {
			held.text = distinctCertificates(bundles)
		} else if !has {
			return nil, wrap("read the ClusterTrustBundles", err)
		}
		held.refresh = time.Now().Add(bundleRefresh)
		b.anchors[key] = held
		time.AfterFunc(bundleRefresh, notifier(b.changed))
	}
	if len(held.text) == 0 && !isSet(want.Optional) {
		delete(b.anchors, key)
		return nil, errors.New("it selects no ClusterTrustBundle")
	}
	return held.text, nil
}

func (b builder) listTrustBundles(want *corev1.ClusterTrustBundleProjection) ([]certificatesv1.ClusterTrustBundle, error) {
	var options metav1.ListOptions
	switch {
	case want.Name != nil:
		options.FieldSelector = fields.OneTermEqualSelector("metadata.name", *want.Name).String()
	case want.SignerName == nil, want.LabelSelector == nil:
		return nil, nil
	default:
		selector, err := metav1.LabelSelectorAsSelector(want.LabelSelector)
		if err != nil {
			return nil, err
		}
		options.FieldSelector, options.LabelSelector = fields.OneTermEqualSelector("spec.signerName", *want.SignerName).String(), selector.String()
	}
	var list certificatesv1.ClusterTrustBundleList
	err := b.requests.Within(b.ctx, requestTimeout, func(ctx context.Context) (err error) {
		// Clusters before Kubernetes 1.37 serve the same fields as v1beta1.
		for _, version := range []string{"v1", "v1beta1"} {
			var text []byte
			text, err = b.Client.CertificatesV1().RESTClient().Get().AbsPath("/apis", certificatesv1.GroupName, version, "clustertrustbundles").
				Param("fieldSelector", options.FieldSelector).Param("labelSelector", options.LabelSelector).SetHeader("Accept", "application/json").DoRaw(ctx)
			if err == nil {
				return json.Unmarshal(text, &list)
			}
			if !apierrors.IsNotFound(err) {
				break
			}
		}
		return err
	})
	return list.Items, err
}

func distinctCertificates(bundles []certificatesv1.ClusterTrustBundle) []byte {
	var all []string
	for _, bundle := range bundles {
		for block, rest := pem.Decode([]byte(bundle.Spec.TrustBundle)); block != nil; block, rest = pem.Decode(rest) {
			all = append(all, string(pem.EncodeToMemory(block)))
		}
	}
	slices.Sort(all)
	return []byte(strings.Join(slices.Compact(all), ""))
}
