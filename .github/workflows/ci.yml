name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  # New vulnerabilities are found in code that has not changed.
  schedule: [{cron: "17 4 * * 1"}]
permissions:
  contents: read
jobs:
  vulnerabilities:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-go@v6
        with: {go-version-file: go.mod}
      - run: go run golang.org/x/vuln/cmd/govulncheck@v1.10.0 ./...
  check:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-long]
    steps:
      - uses: actions/checkout@v5
        # The upgrade test builds an older release from the history.
        with: {persist-credentials: false, fetch-depth: 0}
      - uses: actions/setup-go@v6
        with: {go-version-file: go.mod}
      # The JavaScript client of the tests needs it.
      - uses: actions/setup-node@v5
        with: {node-version: 22}
      # Only root can run the tests of whole systems and of the package.
      - run: sudo env "PATH=$PATH" "GOCACHE=$(go env GOCACHE)" "GOMODCACHE=$(go env GOMODCACHE)" ${{ matrix.command }}
      - name: Let the caches be saved
        if: always()
        run: sudo chown -R "$USER" "$(go env GOCACHE)" "$(go env GOMODCACHE)"
