# Each goal does its own set-up, root or not: what the machine lacks is unpacked into
# ~/.cache/farblock-lab, and nothing is installed.

CARGO ?= cargo
BIN = $(abspath $(or $(CARGO_TARGET_DIR),target))/debug

.PHONY: build demo demo-rdma test lint

build:
	$(CARGO) build --locked --workspace --bins

# Serves a scratch file, and verifies it through the initiator and the mount.
demo: build
	scripts/demo "$(BIN)"

# The same, in a guest that has an RDMA device.
demo-rdma: build
	tests/lab/guest scripts/demo "$(BIN)"

# Every test, the guest's too. `make test ONLY=mount` runs those with that in their name.
test: build
	$(CARGO) test --locked --workspace --no-fail-fast -- $(ONLY)

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- --deny warnings
	scripts/shellcheck
	RUSTDOCFLAGS="--deny warnings" $(CARGO) doc --locked --workspace --no-deps
