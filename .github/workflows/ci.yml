name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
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
