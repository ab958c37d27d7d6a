package config

import (
	"log/slog"
	"os"
	"strings"

	"github.com/torpor/torpor/metrics"
)

// retired are vk-cocoon's variables that have no meaning here, each with the reason.
var retired = []struct {
	variables []string
	why       string
}{
	{[]string{"VK_COCOON_BIN", "VK_COCOON_MACOS_BIN"}, "the node runs hypervisors itself"},
	{[]string{"COCOON_MACOS_VNC_PASSWORD"}, "the node runs no macOS guests"},
	{[]string{"VK_PEER_ADDR"}, "snapshots move only through the registry"},
	{[]string{"VK_STAGING_DIR", "VK_COCOON_SNAPSHOT_DIR"}, "a VM's own files in the state directory are its snapshot"},
	{[]string{"VK_RESTORE_MODE"}, "a wake always maps the guest's memory"},
	{[]string{"SNAPSHOT_ZSTD_LEVEL", "SNAPSHOT_CHUNK_SIZE_MIB"}, "the snapshot format fixes its compression and its chunk size"},
	{[]string{"SNAPSHOT_MEMORY_BUDGET_MIB", "SNAPSHOT_PULL_BUDGET_MIB"}, "transfers stream, in a little memory whatever their size"},
}

// ReportRetired warns of each retired variable that is set. It logs no values, because one of them is a password.
func ReportRetired(log *slog.Logger) {
	for _, group := range retired {
		for _, variable := range group.variables {
			if strings.TrimSpace(os.Getenv(variable)) != "" {
				log.Warn("a variable of vk-cocoon is ignored", "variable", variable, "reason", group.why)
			}
		}
	}
	log.Info("some metrics of vk-cocoon describe nothing here, and are not served", "metrics", strings.Join(metrics.Retired(), ","))
}
