package clustertest

import "testing"

func TestTheFakeConforms(t *testing.T) {
	fake := new(Cluster)
	Conformance(t, fake, fake)
	CatalogConformance(t, new(Catalog), fake.AddPod("team", "desk"))
}
