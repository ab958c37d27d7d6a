// Package volumes holds no code but the long tests of claims and of resizing, with real guests in a lab of two nodes.
// `make test-volumes` runs them.
package volumes
