version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - gocritic
    - intrange
    - misspell
    - modernize
    - nilerr
    - noctx
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    depguard:
      rules:
        only-the-edge-knows-kubernetes:
          files: ["**/vm/**", "**/netwatch/**", "**/snapshot/**", "**/metrics/**", "**/internal/lifecycle/**", "**/internal/machine/**"]
          deny:
            - {pkg: k8s.io, desc: "only provider, cmd and the lab know Kubernetes"}
        no-fake-ships:
          files: ["!$test", "!**/porttest/**", "!**/machinetest/**"]
          deny:
            - {pkg: github.com/torpor/torpor/vm/vmtest, desc: "fakes are for tests"}
            - {pkg: github.com/torpor/torpor/internal/hostnet/porttest, desc: "fakes are for tests"}
            - {pkg: github.com/torpor/torpor/internal/machine/machinetest, desc: "fakes are for tests"}
            - {pkg: github.com/torpor/torpor/internal/testenv, desc: "it is for tests"}
    forbidigo:
      # The pattern has no type, so that it also matches the rigs that embed a testing.TB.
      forbid:
        - {pattern: '\.Skip(f|Now)?$', msg: "use testenv.Require or testenv.Without, which TORPOR_TEST_NO_SKIP turns into a failure"}
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
