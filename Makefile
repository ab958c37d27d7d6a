# torpor-guest runs with no libraries beside it.
export CGO_ENABLED := 0

.PHONY: build demo test lint clean

build:
	go build -o bin/ ./cmd/...

demo: build
	bin/torpor-lab demo

# A test that lacks a real part fails here, where plain `go test` skips it.
test: build
	bin/torpor-lab install
	TORPOR_TEST_NO_SKIP=1 go test -count=1 -timeout=30m $(TESTFLAGS) ./...

lint:
	golangci-lint run ./...

clean:
	rm -rf bin
