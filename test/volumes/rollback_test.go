package volumes

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// Each transaction moves money between two accounts, and notes that. So a state that mixes two moments has a wrong sum.
const transfer = `with moved as (update accounts set balance = balance + case when id = %d then -7 else 7 end where id in (%[1]d, %d))
insert into rows values (%d, repeat(md5('%[3]d'), 30))`

func TestPostgresIsConsistentAfterARollbackUnderLoad(t *testing.T) {
	r := rig.New(t)
	system, plugin := testenv.Workload(t, "postgres"), r.Administrator()
	pushPostgres(r, system)
	r.RemoveCheckpointsAtEnd()
	r.Cleanup(rig.Claim{Rig: r, Name: "data-db-0"}.Remove)
	r.Apply(fmt.Sprintf(postgresSet, "storageClassName: torpor"))
	g := r.Existing("db-0")
	g.AwaitLog("running bootstrap script ... ok")
	g.Await("ready", "")
	client := &writer{Rig: r, system: system, statement: func(id int) string { return fmt.Sprintf(transfer, id%50, 50+id%49, id) }}
	client.await("create table if not exists accounts as select generate_series(0, 99) id, 0 balance")
	started, stop := client.start()
	defer stop()

	before := client.rows()
	plugin.Do("checkpoint", "db-0", "busy")
	client.wantEveryRow("a checkpoint")
	client.wantEveryRow("more work")
	later := client.rows()
	plugin.Do("rollback", "db-0", "busy")
	wantConsistent := func(when string) {
		found := strings.Fields(client.await("select id from rows where text = repeat(md5(id::text), 30)"))
		lacks := func(id string) bool { return !slices.Contains(found, id) }
		if slices.ContainsFunc(before, lacks) || !lacks(later[len(later)-1]) {
			t.Errorf("%s, the rows are %v; the checkpoint came after %v, and before the last of %v", when, found, before, later)
		}
		sums := client.await("select sum(balance), sum(balance) filter (where id >= 50) - 7 * (select count(*) from rows) from accounts")
		testenv.Must(t, rig.Same("the sums "+when, sums, "0|0\n"))
	}
	wantConsistent("after the rollback")
	testenv.Must(t, rig.Same("the server's start", client.await("select pg_postmaster_start_time()"), started))

	// The server then has only what the volume holds, and checks each page's checksum as it reads that.
	plugin.Do("reboot", "db-0")
	wantConsistent("after a boot")
	if client.await("select pg_postmaster_start_time()") == started {
		t.Error("the server has not started again")
	}
}

func TestARollbackIsRefusedByNameWhileAnotherPodHasTheClaim(t *testing.T) {
	r := rig.New(t)
	plugin, claim := r.Administrator(), r.CreateClaim("lent", "16Mi")
	r.RemoveCheckpointsAtEnd()
	g := r.Create("owner", "node-1", rig.Hasty, claim.At("/data"))
	g.Page()
	plugin.Do("checkpoint", "owner", "safe")
	g.Hibernate()
	for _, node := range rig.Nodes {
		borrower := r.Create("borrower", node, rig.Hasty, claim.At("/data"))
		borrower.Page()
		plugin.WantRefusal("the pod borrower has the claim lent", "rollback", "owner", "safe")
		borrower.Remove()
	}
	plugin.WantRefusal("the claim lent", "rollback", "owner", "safe")
}

func TestARollbackIsRefusedByNameOnceADeviceHasChanged(t *testing.T) {
	r := rig.New(t)
	plugin := r.Administrator()
	r.RemoveCheckpointsAtEnd()
	g := r.Create("device", "node-1", rig.Hasty, localClaim(r, "raw", newLoop(r, 32*rig.MiB).device).DeviceAt("/dev/raw"))
	const write = " | dd of=/dev/raw bs=1M seek=20 conv=fsync status=none"
	g.Remember("before")
	g.Sh("echo one" + write)
	plugin.Do("checkpoint", "device", "safe")
	for range 2 {
		g.Remember("after")
		plugin.Do("rollback", "device", "safe")
		g.WantPage("before")
	}

	g.Remember("after")
	g.Sh("echo two" + write)
	plugin.WantRefusal("the claim raw has changed since", "rollback", "device", "safe")
	plugin.WantRefusal("only a claim of the class torpor can be copied", "fork", "device", "copy")
	g.WantPage("after")
}
