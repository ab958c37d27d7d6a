package clustertest

import "testing"

func TestTheFakeConforms(t *testing.T) {
	fake := new(Cluster)
	Conformance(t, fake, fake)
}
