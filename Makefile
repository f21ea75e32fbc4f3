# Each goal does its own set-up, root or not: what the machine lacks is unpacked into
# ~/.cache/farblock-lab, and nothing is installed.

CARGO ?= cargo
BIN = $(abspath $(or $(CARGO_TARGET_DIR),target))/debug

.PHONY: bench bench-ceph bench-costs bench-guest bench-limits bench-rdma bench-scale bindings build build-tests crates deb demo demo-rdma fuzz header
.PHONY: fio-engine install-c lint qualify release simulate
.PHONY: test test-asan test-ceph test-cluster test-cross test-guest test-install test-iwarp test-kernels test-release

build:
	$(CARGO) build --locked --workspace --bins

# Serves a scratch file, and verifies it through the initiator and the mount.
demo: build
	scripts/demo "$(BIN)"

# The same, in a guest that has an RDMA device.
demo-rdma: build
	tests/lab/guest scripts/demo "$(BIN)"

# Always the whole workspace with its tests, so that features unify one way and nothing is built twice.
build-tests:
	$(CARGO) build --locked --workspace --bins --lib --tests

TEST = $(CARGO) test --locked --workspace --no-fail-fast

# The first tier: every test that is not ignored. One guest boots, for tests/guest/interop.rs.
# `make test ONLY=mount` runs the tests with that in their name, whichever tier they are in,
# but not the cluster's.
test: build-tests
	$(TEST) -- $(ONLY)
	$(if $(ONLY),$(MAKE) -j1 test-guest test-install)

# The second tier: the other cases in the guest. Each thread keeps one guest busy.
test-guest: build-tests
	$(TEST) --test guest -- --ignored --test-threads 2 $(ONLY)

# The third tier. Its parts run one at a time, since the cluster needs an idle machine.
test-release:
	$(MAKE) -j1 --keep-going test-install test-kernels crates simulate test-asan test-cross test-ceph test-cluster

# Installing from Git, and the Debian package under systemd.
test-install: build-tests
	$(TEST) --test release -- --ignored --test-threads 1 $(ONLY)

# The first tier's guest cases, on the oldest kernel that Farblock supports and on Debian's newest.
KERNELS ?= 6.1 newest
test-kernels: build-tests
	for kernel in $(KERNELS); do LAB_KERNEL=$$kernel $(TEST) --test guest -- $(ONLY) || exit; done

# A replicated pair's failover and recovery, OCFS2, and PostgreSQL on volumes, each on several
# guests. ONLY picks one.
test-cluster: build-tests
	tests/lab/kernel 6.12 >/dev/null
	tests/lab/kernel 6.1 >/dev/null
	$(TEST) --test cluster -- --ignored --nocapture --test-threads 1 $(ONLY)

# Gateways that fail, on a Ceph cluster in a network namespace. ONLY picks some cases.
test-ceph: build-tests
	$(TEST) --test ceph -- --include-ignored --test-threads 1 $(ONLY)

# The tests of buffers and teardown under AddressSanitizer. ONLY picks others.
test-asan:
	CARGO="$(CARGO)" scripts/asan "$(dir $(BIN))asan" $(ONLY)

# Over Soft-iWARP in the guest, given its module as SIW=FILE.
test-iwarp: build
	tests/lab/iwarp "$(BIN)" "$(SIW)"

# Builds for ppc64le and aarch64, and tests under emulation. ARCHES="ppc64le" picks one.
test-cross: build
	scripts/cross "$(BIN)" $(ARCHES)

# The simulator. SEEDS is one seed, or the first and how many.
SEEDS ?= 0 10000
simulate: build
	"$(BIN)/simulate" $(SEEDS)

# Fuzzes each of TARGETS for SECONDS. The default is all of them: see docs/internals/testing.md.
SECONDS ?= 600
fuzz:
	CARGO="$(CARGO)" scripts/fuzz $(SECONDS) $(TARGETS)

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --features farblock-fuzz/targets -- --deny warnings
	$(CARGO) clippy --locked -p farblock --no-default-features -- --deny warnings
	scripts/shellcheck
	scripts/python -m ruff format --check
	scripts/python -m ruff check
	scripts/python -m mypy --strict --cache-dir "$(dir $(BIN))mypy" initiator/python/src initiator/python/examples benches/compare/bindings
	$(CARGO) package --locked --quiet --no-verify --allow-dirty $(CRATES)
	RUSTDOCFLAGS="--deny warnings" $(CARGO) doc --locked --workspace --no-deps

# The two programs and their libraries as a registry would get them, each built from its
# archive, in target/package.
# Cargo caches a crate by its version and its folder, so a used folder would check old sources.
CRATES = $(addprefix -p ,$(sort $(filter farblock%,$(shell \
	$(CARGO) tree --locked --edges normal --prefix none -p farblock -p farblock-target))))
crates:
	mkdir -p "$(dir $(BIN))package"
	fresh=$$(mktemp -d "$(dir $(BIN))package/build.XXXXXX") && trap 'rm -rf "$$fresh"' EXIT && \
	$(CARGO) package --locked --target-dir "$$fresh" $(CRATES) $(FLAGS) && \
	cp "$$fresh"/package/*.crate "$(dir $(BIN))package"

# The libraries for C and Python, in target/bindings.
BINDINGS = $(dir $(BIN))bindings
bindings:
	$(CARGO) build --locked --profile bindings -p farblock-c -p farblock-python

# The C library with its header and its pkg-config file. DESTDIR and LIBDIR work as usual.
PREFIX ?= /usr/local
install-c:
	$(CARGO) build --locked --profile bindings -p farblock-c
	initiator/c/install "$(BINDINGS)/libfarblock_c.so" "$(PREFIX)" $(LIBDIR)

header:
	FARBLOCK_WRITE_HEADER=1 $(TEST) --test header

# The engine for fio, in target/fio. FIO_SOURCE is the source of your fio, unless that is Debian's.
fio-engine:
	$(CARGO) build --locked --profile bindings -p farblock-c
	initiator/fio/build "$(BINDINGS)/libfarblock_c.so" "$(dir $(BIN))fio" $(FIO_SOURCE)

# The Debian package, in target/debian.
deb:
	$(CARGO) build --locked --release -p farblock-target -p farblock -p farblock-bench --bins
	CARGO="$(CARGO)" packaging/deb "$(RELEASE)" "$(dir $(BIN))debian"

# Farblock beside its peers. SPDK_BIN names a folder with nvmf_tgt and spdk_nvme_perf, and FLAGS
# passes options such as `--rounds 3 --only digests`.
RELEASE = $(dir $(BIN))release
COMPARE = "$(RELEASE)/farblock-compare" "$(RELEASE)" $(if $(SPDK_BIN),--spdk "$(SPDK_BIN)") $(FLAGS)

release:
	$(CARGO) build --locked --release --workspace --exclude farblock-c --exclude farblock-python --bins --lib
	mkdir -p "$(RELEASE)/card"
	for name in librdmacm libibverbs; do ln -sf ../libfarblock_card.so "$(RELEASE)/card/$$name.so.1"; done

ON_STAND_IN = LD_LIBRARY_PATH="$(RELEASE)/card" FARBLOCK_CARD_CHECKS=off FARBLOCK_CARD_PAYLOAD=off \
	FARBLOCK_CARD_NETWORK=bench$$$$ $(COMPARE) --stand-in --folder "$(RELEASE)"

bench: release bindings
	$(COMPARE) --folder "$(RELEASE)"

# How closely caps are met, and how evenly hosts share a saturated target.
bench-limits: release
	$(COMPARE) --folder "$(RELEASE)" --limits

# A volume's I/O, a target with 10,000 volumes or subsystems, and a mount of 1,000.
bench-scale: release
	$(COMPARE) --folder "$(RELEASE)" --volumes
	$(COMPARE) --folder "$(RELEASE)" --subsystems

# The pauses of a failover, I/O beside fio's rbd engine, and an idle gateway, on a Ceph cluster.
bench-ceph: release
	FARBLOCK_BINARIES="$(RELEASE)" "$(RELEASE)/bench-ceph" $(ONLY)

# On this machine's card if RDMA_IP is its address, as root. Otherwise on the stand-in card.
bench-rdma: release bindings
ifdef RDMA_IP
	$(COMPARE) --rdma $(RDMA_IP)
else
	$(ON_STAND_IN)
endif

# Verified loads and the comparison on this machine's card at RDMA_IP, with a report to send us.
# SOURCE_IP is the address of a second port, from which the loads then come.
REPORT ?= $(dir $(BIN))qualify.md
qualify: release
	scripts/qualify "$(RELEASE)" "$(REPORT)" "$(RDMA_IP)" $(SOURCE_IP) -- $(if $(SPDK_BIN),--spdk "$(SPDK_BIN)") $(FLAGS)

# On Soft-RoCE in the guest, beside Linux's target.
bench-guest: release
	tests/lab/guest --memory 4096 --timeout 1800 $(COMPARE) --rdma 192.0.2.1 --folder /run

# What one I/O costs over RDMA, in things that emulation does not distort. It needs valgrind,
# and one that lets other threads run during io_uring_enter: 3.19 does not, and 3.27 does.
bench-costs: release
	$(ON_STAND_IN) --costs
	$(ON_STAND_IN) --sharing
	tests/lab/guest scripts/rdma-calls "$(RELEASE)"
