// Package agentsandbox holds no code but the tests in which the real controller of kubernetes-sigs/agent-sandbox, and its
// Python client, drive a lab of two nodes. `make test-agent-sandbox` runs them.
package agentsandbox
