# torpor-guest runs with no libraries beside it.
export CGO_ENABLED := 0

.PHONY: build package demo test-tools test test-end-to-end test-units test-exhaustive test-simulation test-long test-incidents test-stories test-disk-image test-docker test-installation test-volumes agent-sandbox test-agent-sandbox simulate chaos fuzz test-operator test-newer-kubernetes test-guides upstream-suite conformance test-lifecycle test-network test-storage bench test-cloud-hypervisor bench-cloud-hypervisor record-cloud-hypervisor need-cloud-hypervisor lint clean

build:
	go build -o bin/ ./cmd/...

# A .deb and a tarball for each architecture, and the kubectl plugin for each system, in dist. Guests are x86-64 under both.
ARCHES = amd64 arm64
VERSION = 0.0~git$(shell git show --no-patch --format=%cd.%h --date=format:%Y%m%d%H%M)
package:
	rm -rf dist && mkdir dist
	for arch in $(ARCHES); do \
		GOARCH=$$arch go build -trimpath -ldflags='-s -X main.version=$(VERSION)' -o bin/$$arch/ ./cmd/torpor ./cmd/kubectl-torpor && \
		GOARCH=amd64 go build -trimpath -ldflags=-s -o bin/$$arch/ ./cmd/torpor-guest || exit; \
	done
	go build -trimpath -o bin/host/ ./cmd/torpor
	for arch in $(ARCHES); do TORPOR=$(CURDIR)/bin/host/torpor deploy/package/build '$(subst -,~,$(VERSION))' $$arch bin/$$arch dist || exit; done
	deploy/package/plugin '$(VERSION)' dist
	cd dist && sha256sum *torpor_* >SHA256SUMS

# The same rules, for prometheus-operator.
deploy/monitoring/prometheus-rule.yaml: deploy/monitoring/rules.yml
	{ printf '# Made from rules.yml by `make $@`.\napiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata:\n  name: torpor\nspec:\n'; sed 's/^/  /' $<; } >$@

demo: build
	bin/torpor-lab demo

# The parts that no target can provide on this machine. test/testenv/skip.go lists all parts.
UNAVAILABLE = $(TORPOR_TEST_WITHOUT) \
	$(if $(filter 0,$(shell id -u)),,root) \
	$(if $(wildcard .git),,history) \
	$(if $(TORPOR_TEST_CLOUD_HYPERVISOR_SPEC)$(TORPOR_TEST_OPERATOR_PODS),,reference-files)

# $(call strict,PARTS) is the environment in which a test fails if it lacks anything but those parts and the unavailable ones.
strict = TORPOR_TEST_NO_SKIP=1 TORPOR_TEST_WITHOUT='$(strip $(1) $(UNAVAILABLE))' TORPOR_TEST_PROGRAMS="$(CURDIR)/bin"

# The test of `go install` has no network, and needs the go.mod of modules that no build here fetches.
test-tools: build
	bin/torpor-lab install
	go mod download && go mod graph >/dev/null

# The end-to-end tests take longest and often wait, so the others run beside them, one after the other.
test: test-tools
	$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync=line --assume-old=test-tools test-end-to-end test-units test-exhaustive test-simulation

test-end-to-end: test-tools
	$(call strict,operator emulated-host newer-kubernetes) go test -count=1 -timeout=45m -skip='^($(INCIDENTS)|$(STORIES)|$(DISK_IMAGE)|$(DOCKER)|$(INSTALLATION))' $(TESTFLAGS) ./test/e2e

# What takes too long for `make test`, and needs nothing that the lab cannot install.
test-long: test-guides test-incidents test-stories test-disk-image test-docker test-installation test-volumes test-agent-sandbox simulate

# These wait for timers of the node, the cluster or Prometheus.
INCIDENTS = TestIncident|TestALateLease|TestOperatingPrometheus
test-incidents: test-tools
	$(call strict) go test -count=1 -timeout=45m -run='^($(INCIDENTS))' $(TESTFLAGS) ./test/e2e

# Each of these boots many guests, or keeps them busy.
STORIES = TestFlowsOfThePlayed|TestTheExample(StatefulSet|Deployment)|TestEachContainerHas|TestBandwidthIs|TestGuestsJoin|TestGuestsFollowTheUplinks|TestAPolicyHolds|TestAGuestLoadsItsKernels|TestALazyWake(Loses|IsHealed)|TestALazyClone|TestAScheduleKeeps|TestThePluginNeeds|TestSleepKeepsTo|TestAForkGetsTheSecrets
test-stories: test-tools
	$(call strict) go test -count=1 -timeout=45m -run='^($(STORIES))' $(TESTFLAGS) ./test/e2e

# An emulated boot of a whole system takes minutes.
DISK_IMAGE = TestADiskImageBootsByFirmware|TestASystemWithItsOwnKernel
test-disk-image: test-tools
	$(call strict) go test -count=1 -timeout=45m -run='^($(DISK_IMAGE))' $(TESTFLAGS) ./test/e2e

# So do systemd and Docker's daemon.
DOCKER = TestDockerRunsUnderSystemd
test-docker: test-tools
	bin/torpor-lab install-workload docker
	$(call strict) go test -count=1 -timeout=45m -run='^$(DOCKER)' $(TESTFLAGS) ./test/e2e

# Each of these builds the programs once more, as a user would.
INSTALLATION = TestOperatingANodeFrom
test-installation: test-tools
	$(call strict) go test -count=1 -timeout=45m -run='^$(INSTALLATION)' $(TESTFLAGS) ./test/e2e

# PostgreSQL on each kind of claim, and all that can go wrong with a claim.
test-volumes: test-tools
	bin/torpor-lab install-workload postgres
	$(call strict,$(if $(TORPOR_TEST_CSI_DRIVER),,csi-driver)) TORPOR_TEST_CSI_DRIVER="$(abspath $(TORPOR_TEST_CSI_DRIVER))" \
		go test -count=1 -timeout=90m $(TESTFLAGS) ./test/volumes

# The controller of kubernetes-sigs/agent-sandbox, unmodified, and its CRDs.
agent-sandbox:
	cd test/agentsandbox/controller && go build -ldflags=-s -o $(CURDIR)/bin/agent-sandbox/ tool && \
		install -D -m 644 -t $(CURDIR)/bin/agent-sandbox/crds $$(go list -m -f '{{.Dir}}' sigs.k8s.io/agent-sandbox)/k8s/crds/*.yaml

test-agent-sandbox: test-tools agent-sandbox
	bin/torpor-lab install-workload python
	$(call strict) go test -count=1 -timeout=45m $(TESTFLAGS) ./test/agentsandbox

# The race detector needs cgo. By default it also delays the exit of every test binary by a second.
WITH_RACE = CGO_ENABLED=1 GORACE=atexit_sleep_ms=0 go test -race -count=1 -p=1 -timeout=45m $(TESTFLAGS)
UNITS = $(filter-out %/test/e2e %/test/bench %/test/simulation %/test/guides %/test/conformance %/test/volumes %/test/agentsandbox,$(shell go list ./...))
test-units: test-tools
	$(call strict,cloud-hypervisor) $(WITH_RACE) -skip='^($(EXHAUSTIVE))' $(UNITS)

# These unit tests put very many inputs through code that smaller tests already run under the race detector.
# With it they take minutes: `make test-exhaustive CGO_ENABLED=1 TESTFLAGS=-race`.
EXHAUSTIVE = TestLimitsHold|TestAnIdleNodeWithManyHibernatedVMs|TestPromisesHoldForEveryCombination|TestAScheduleSkipsAVM|TestAGuestSleepsOnlyOnce|TestOnlyADeliberateDeleteDiscards
test-exhaustive: test-tools
	$(call strict) go test -count=1 -p=1 -timeout=45m $(TESTFLAGS) -run='^($(EXHAUSTIVE))' \
		$(sort $(dir $(shell grep -rlE --include='*_test.go' '^func ($(EXHAUSTIVE))' .)))

# The race detector makes a history five times slower, so it gets a smaller sample, with seeds of its own.
test-simulation: test-tools
	$(call strict) $(WITH_RACE) ./test/simulation -first=1000001 -histories=200
	$(call strict) go test -count=1 -timeout=45m $(TESTFLAGS) ./test/simulation -histories=1000

# Many histories, which must also come across every hard case.
HISTORIES = 10000
simulate: test-tools
	$(call strict) go test -count=1 -timeout=24h $(TESTFLAGS) ./test/simulation -histories=$(HISTORIES)

# Cycles real guests while daemons are killed, the network is cut and disks fill. SEED picks another run.
SEED = 1
CYCLES = 500
KILLS = 100
GUESTS = 4
chaos: build
	bin/torpor-lab install
	$(call strict) go test -count=1 -timeout=12h -v -run=TestChaos ./test/e2e -cycles=$(CYCLES) -kills=$(KILLS) -guests=$(GUESTS) -seed=$(SEED)

# Runs each fuzzer for FUZZTIME. `make test` runs only their seeds.
FUZZTIME = 1m
fuzz:
	grep -rE --include='*_test.go' -o '^func Fuzz\w+' . | while IFS=' :' read -r file _ name; do \
		go test -run='^$$' -fuzz="^$$name$$" -fuzztime=$(FUZZTIME) "$${file%/*}" || exit; \
	done

# The operator's flows, which `make test-stories` only plays, against the real cocoon-operator.
test-operator: build
	@test -x "$$TORPOR_TEST_OPERATOR" -a -d "$$TORPOR_TEST_CRDS" || { echo "Name cocoon-operator's binary in TORPOR_TEST_OPERATOR, and the directory of its CRDs in TORPOR_TEST_CRDS." >&2; exit 1; }
	bin/torpor-lab install
	$(call strict) TORPOR_TEST_OPERATOR="$$(realpath "$$TORPOR_TEST_OPERATOR")" TORPOR_TEST_CRDS="$$(realpath "$$TORPOR_TEST_CRDS")" \
		go test -count=1 -timeout=60m -v -run=TestFlowsOfTheRealOperator ./test/e2e

# The pod fields that the lab's API server does not know yet.
test-newer-kubernetes: test-tools
	@test -x "$$TORPOR_TEST_API_SERVER" || { echo "Name kube-apiserver 1.37 in TORPOR_TEST_API_SERVER." >&2; exit 1; }
	$(call strict) TORPOR_LAB_API_SERVER="$$(realpath "$$TORPOR_TEST_API_SERVER") --feature-gates=EmptyDirVolumeMode=true,VolumeBindMountOptions=true" \
		go test -count=1 -timeout=15m -v -run=TestFieldsOfANewerKubernetes ./test/e2e

# Runs the commands of the guides in docs/guides against a lab.
test-guides: test-tools agent-sandbox
	$(call strict) go test -count=1 -timeout=30m -v ./test/guides

# Builds Kubernetes' own tests and the programs of their images. The tests of container lifecycles cannot be
# imported, so their two files are laid over the suite's directory.
UPSTREAM = test/conformance/upstream
upstream-suite:
	mkdir -p bin/upstream
	cd $(UPSTREAM) && go build -ldflags=-s -o $(CURDIR)/bin/upstream/ tool ./small-agnhost && \
		from=$$(go list -m -f '{{.Dir}}' k8s.io/kubernetes)/test/e2e_node && \
		install -m 644 $$from/../images/agnhost/porter/localhost.* $(CURDIR)/bin/upstream && \
		printf '{"Replace": {"lifecycle_test.go": "%s", "construction_test.go": "%s"}}' \
			$$from/container_lifecycle_test.go $$from/container_lifecycle_pod_construction.go >$(CURDIR)/bin/upstream/overlay.json && \
		go test -c -vet=off -overlay=$(CURDIR)/bin/upstream/overlay.json -o $(CURDIR)/bin/upstream/suite.test .

# The tests that are both Conformance and NodeConformance, and those of sidecars and container lifecycles.
# FOCUS is a pattern that picks among them.
FOCUS =
WITH_UPSTREAM = $(call strict) go test -count=1 -timeout=8h -v ./test/conformance -suite='$(CURDIR)/bin/upstream' -focus='$(FOCUS)'
conformance: test-tools upstream-suite
	$(WITH_UPSTREAM) -run=TestNodeConformance

test-lifecycle: test-tools upstream-suite
	$(WITH_UPSTREAM) -run=TestContainerLifecycles

# The Conformance tests of DNS and Services, and the tests of NetworkPolicy.
test-network: test-tools upstream-suite
	$(WITH_UPSTREAM) -run=TestNetwork

# The tests of a storage driver, for the class torpor.
test-storage: test-tools upstream-suite
	$(WITH_UPSTREAM) -run=TestStorage

# Measures the targets of docs/reference/performance.md, and fails if one is missed. BENCH picks among them.
BENCH = .
bench: build agent-sandbox
	bin/torpor-lab install
	bin/torpor-lab install-workload python
	$(call strict) go test -count=1 -timeout=90m -v -run='^$$' -bench='$(BENCH)' -benchtime=1x ./test/bench

# Tests against real Cloud Hypervisor, in an emulated host if KVM does not work here.
# STORY picks the end-to-end tests, which are slow there; STORY=. runs them all.
STORY = ACheckpointUndoes|AClaimOutlives|ALazyWakeOutlasts|ALazyPullThat|AForkIs|AForkGetsTheSecrets|EachExampleOf/database|KernelsModules|KubectlReaches|EnvironmentVolumes|ProbesDecide|KeepsItsMemory/local_copy|KeepsItsMemory/killed|MovesBetweenNodes|CostsWhatChanged|NoBackend|PodsLimits|ShortOfMemory|TestSleep|AFullDiskMakes|PackageUnderSystemd
CLOUD_HYPERVISOR = $(abspath $(shell command -v "$${TORPOR_TEST_CLOUD_HYPERVISOR:-cloud-hypervisor}"))
# A host with real KVM is not the emulated one, and its user may not be root.
WITH_KVM = $(call strict,operator newer-kubernetes firmware qemu-nodes emulated-host root) TORPOR_TEST_KVM=1 TORPOR_TEST_CLOUD_HYPERVISOR="$(CLOUD_HYPERVISOR)" \
	go test -count=1 -p=1 -timeout=180m -exec="'$(CURDIR)/bin/torpor-lab' with-kvm --"

test-cloud-hypervisor: need-cloud-hypervisor build
	$(WITH_KVM) -v ./vm/cloudhypervisor ./vm/qemu
	$(WITH_KVM) -v -run='$(STORY)' ./test/e2e

# Measures the speed of a guest's memory, for docs/reference/performance.md.
bench-cloud-hypervisor: need-cloud-hypervisor build
	$(WITH_KVM) -v -run='^$$' -bench=. -benchtime=3x $(TESTFLAGS) ./vm/cloudhypervisor

# Rewrites the exchanges that `make test` replays.
record-cloud-hypervisor: need-cloud-hypervisor build
	TORPOR_EMULATED_OUT="$(CURDIR)/vm/cloudhypervisor/testdata" $(WITH_KVM) ./vm/cloudhypervisor -run=TestExchanges -record

need-cloud-hypervisor:
	@test -x "$(CLOUD_HYPERVISOR)" || { echo "No Cloud Hypervisor: put cloud-hypervisor v53 on PATH, or name it in TORPOR_TEST_CLOUD_HYPERVISOR." >&2; exit 1; }

lint:
	golangci-lint run ./...
	cd test/conformance/upstream && golangci-lint run ./...

clean:
	rm -rf bin dist
