package config

import (
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/node/keys"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/snapshot"
)

// maxList is the most entries in a list. That many name servers fit in one DHCP option.
const maxList = 63

// MaxPEMFile is the largest PEM file that is read. It is many times the size of a bundle of all public
// authorities.
const MaxPEMFile = 4 << 20

func plain(text string) (string, error) { return text, nil }

func absolute(text string) (string, error) { return filepath.Abs(text) }

func existing(text string) (string, error) {
	_, err := os.Stat(text)
	return text, err
}

// keyFile lets a node start with a file that others can read, and so serve its guests. Every transfer refuses that file.
func keyFile(text string) (string, error) {
	if _, err := keys.ReadFile(text); err != nil && !errors.Is(err, keys.ErrExposed) {
		return "", err
	}
	return absolute(text)
}

// authorities returns the text of a file of certificate authorities.
func authorities(path string) (string, error) {
	text, err := textfile.Read(path, MaxPEMFile)
	if err == nil && !x509.NewCertPool().AppendCertsFromPEM([]byte(text)) {
		err = errors.New("it has no certificate in PEM form")
	}
	return text, err
}

func onlyAuthorities(path string) (*x509.CertPool, error) {
	text, err := authorities(path)
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(text))
	return pool, err
}

func firstOf(problems []string) error {
	if len(problems) > 0 {
		return errors.New(problems[0])
	}
	return nil
}

func labelValue(text string) (string, error) {
	return text, firstOf(validation.IsValidLabelValue(text))
}

// NodeName also checks that the name is a valid label value, because it becomes the hostname label.
func NodeName(text string) (string, error) {
	return text, firstOf(append(validation.IsDNS1123Subdomain(text), validation.IsValidLabelValue(text)...))
}

func domain(text string) (string, error) {
	text = strings.TrimSuffix(text, ".")
	return text, firstOf(validation.IsDNS1123Subdomain(text))
}

var linkPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,14}$`)

func linkName(text string) (string, error) {
	if !linkPattern.MatchString(text) {
		return "", errors.New("want up to 15 letters, digits, '_', '.' or '-'")
	}
	return text, nil
}

// OneOf returns a parser that accepts one of the choices, in any case.
func OneOf(choices ...string) func(string) (string, error) {
	return func(text string) (string, error) {
		if !slices.Contains(choices, strings.ToLower(text)) {
			return "", fmt.Errorf("want one of %s", strings.Join(choices, ", "))
		}
		return strings.ToLower(text), nil
	}
}

func registryLayout(text string) (snapshot.Layout, error) {
	choice, err := OneOf(string(snapshot.RepositoryPerVM), string(snapshot.SingleRepository))(text)
	return snapshot.Layout(choice), err
}

func logLevel(text string) (level slog.Level, err error) {
	text, err = OneOf("debug", "info", "warn", "warning", "error")(text)
	if err != nil {
		return level, err
	}
	err = level.UnmarshalText([]byte(strings.Replace(text, "warning", "warn", 1)))
	return level, err
}

func boolean(text string) (bool, error) {
	value, err := strconv.ParseBool(text)
	if err != nil {
		return false, errors.New("want true or false")
	}
	return value, nil
}

func integer(least, most int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("want a whole number from %d to %d", least, most)
		}
		return n, nil
	}
}

func duration(least time.Duration) func(string) (time.Duration, error) {
	return func(text string) (time.Duration, error) {
		d, err := time.ParseDuration(text)
		if err != nil || d < least {
			return 0, fmt.Errorf("want a duration with its unit, such as 90s or 5m, of at least %s", least)
		}
		return d, nil
	}
}

func quantity(least, most string) func(string) (*resource.Quantity, error) {
	return func(text string) (*resource.Quantity, error) {
		q, err := resource.ParseQuantity(text)
		// The values are compared as floats, because exact arithmetic takes very long with a huge exponent.
		low, high := resource.MustParse(least), resource.MustParse(most)
		if value := q.AsApproximateFloat64(); err != nil || value < low.AsApproximateFloat64() || value > high.AsApproximateFloat64() {
			return nil, fmt.Errorf("want a Kubernetes quantity from %s to %s", least, most)
		}
		return &q, nil
	}
}

// wholeBytes parses a size. It refuses the suffix m, since 100m is a tenth of a byte and not 100 megabytes.
func wholeBytes(text string) (*resource.Quantity, error) {
	q, err := quantity("0", "1Ei")(text)
	if err != nil || strings.HasSuffix(text, "m") {
		return nil, errors.New("want a size from 0 to 1Ei, such as 200Gi")
	}
	return q, nil
}

func size(least, most int64) func(string) (int64, error) {
	parse := quantity(resource.NewQuantity(least, resource.BinarySI).String(), resource.NewQuantity(most, resource.BinarySI).String())
	return func(text string) (int64, error) {
		q, err := parse(text)
		if err != nil {
			return 0, err
		}
		return q.Value(), nil
	}
}

func address(text string) (netip.Addr, error) {
	a, err := netip.ParseAddr(text)
	if err != nil || a.IsUnspecified() || a.IsMulticast() || a.Zone() != "" {
		return a, errors.New("want the IP address of a host")
	}
	return a.Unmap(), nil
}

func address4(text string) (netip.Addr, error) {
	a, err := address(text)
	if err != nil || !a.Is4() {
		return a, errors.New("want the IPv4 address of a host")
	}
	return a, nil
}

func subnet(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, errors.New("want a subnet such as 10.213.0.0/20")
	}
	return prefix, dhcp.CheckSubnet(prefix)
}

func network4(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || !prefix.Addr().Is4() {
		return prefix, errors.New("want an IPv4 network such as 10.0.0.0/8")
	}
	return prefix, nil
}

func addressOrNetwork(text string) (netip.Prefix, error) {
	if one, err := address(text); err == nil {
		return netip.PrefixFrom(one, one.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, errors.New("want an address, or a network such as 10.0.0.0/8")
	}
	return prefix, nil
}

func listenAddress(text string) (string, error) {
	_, port, err := net.SplitHostPort(text)
	if _, badPort := strconv.ParseUint(port, 10, 16); err != nil || badPort != nil {
		return "", errors.New("want [host]:port")
	}
	return text, nil
}

func registryHost(text string) (string, error) {
	if _, err := name.NewRegistry(text, name.StrictValidation); err != nil {
		return "", errors.New("want host[:port]")
	}
	return text, nil
}

func list[T any](parse func(string) (T, error)) func(string) ([]T, error) {
	return func(text string) (values []T, err error) {
		items := strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
		if len(items) > maxList {
			return nil, fmt.Errorf("want at most %d entries", maxList)
		}
		for _, item := range items {
			value, err := parse(item)
			if err != nil {
				return nil, fmt.Errorf("%q: %w", item, err)
			}
			values = append(values, value)
		}
		return values, nil
	}
}

func relative(text string) (string, error) {
	text = strings.TrimPrefix(text, "/")
	if !filepath.IsLocal(text) {
		return "", errors.New("want a path that does not use .. to leave its parent")
	}
	return text, nil
}

// Namespace checks the name of a namespace.
func Namespace(text string) (string, error) { return text, firstOf(validation.IsDNS1123Label(text)) }
