package vmtest_test

import (
	"testing"

	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

func TestFakeConforms(t *testing.T) {
	host := vmtest.NewFake()
	vmtest.Conformance(t, vmtest.Subject{Open: func(*testing.T) vm.Driver { return host }})
}
