// Package guides runs the commands of the pages in docs/guides against a lab, and compares
// what they print with what the pages show. docs/development.md describes the conventions.
package guides
