// Package conformance runs Kubernetes' own tests of a node against a lab. The tests themselves are
// built from the module in the directory upstream. docs/reference/conformance.md has the results.
package conformance
