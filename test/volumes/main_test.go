package volumes

import (
	"os"
	"regexp"
	"testing"

	"github.com/torpor/torpor/test/rig"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m, regexp.MustCompile(`^TestPostgres`))) }
