PREFIX ?= /usr/local
CARGO ?= cargo
RUSTC ?= rustc
NVCC ?= nvcc
NVCCFLAGS ?= -O2 -arch=native
CFLAGS ?= -O2 -g
STRICT := -Wall -Wextra -Werror
# `make dist` sets TARGET to a Rust target, and the tools that link for it.
TARGET :=
TARGET_CC = $(CC)
OBJCOPY ?= objcopy
FOR_TARGET := $(TARGET:%=--target %)
OBJECTS := build$(TARGET:%=/%)
RELEASE := $(or $(CARGO_TARGET_DIR),target)$(TARGET:%=/%)/release
DEST = "$(DESTDIR)$(PREFIX)"
# The tests and the demo run against this installation.
TREE := build/tree
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

# Each folder's rules.mk adds to these.
#   INSTALLS      targets that install its files under $(DEST)
#   HOSTS         real hosts: .hosts/NAME gets the conda-forge packages in PACKAGES_NAME
#   FIXTURES      what `make test` builds besides the tree
#   OLD_HOSTS     hosts that only `make test-all` fetches
#   OLD_FIXTURES  what it builds for them
#   CHECKS        targets that `make test` runs too
#   LINTS         targets that `make lint` runs too
#   GENERATED     targets that rewrite generated files
#   GPU_FIXTURES  what `make gpu-tree` builds, where there is cargo
#   GPU_PROGRAMS  what `make gpu-test` builds, where there is nvcc
HOSTS := ucx
PACKAGES_ucx := ucx=1.22
SUMMARISE := build/summarise
FAKE_CUDA := build/doubles/cuda/libcuda.so.1
FIXTURES := $(FAKE_CUDA) build/doubles/count_allocations.so

.PHONY: build install tree demo hosts old-hosts test test-all test-programs large-groups generated lint gpu-tree gpu-test clean

build:
	$(CARGO) build --release --locked $(FOR_TARGET) --workspace --exclude putlane-tests --exclude putlane-fake-gpu --exclude putlane-fuzz-targets

include $(wildcard kernels/rules.mk ffi-*/rules.mk) packaging/rules.mk tests/rules.mk

install: build $(INSTALLS)
	install -D -t $(DEST)/bin $(RELEASE)/putlane
	install -D -t $(DEST)/libexec $(RELEASE)/putlane-helper
	install -D -t $(DEST)/include/putlane -m 644 include/putlane/*.h

tree:
	@$(MAKE) --no-print-directory -s install PREFIX=$(TREE) DESTDIR=

# The status 77 means that this system lets no capped link be made, which the command has said.
demo: tree
	$(TREE)/bin/putlane bench
	$(TREE)/bin/putlane bench lanes --link 1G --sizes 4M --batches 3 --case tcp --case default || [ $$? = 77 ]

hosts: $(if $(CONDA),$(HOSTS:%=.hosts/%/.complete))
old-hosts: $(if $(CONDA),$(OLD_HOSTS:%=.hosts/%/.complete))

.hosts/%/.complete:
	rm -rf $(@D)
	$(CONDA) create -y -q -p "$(CURDIR)/$(@D)" --override-channels -c conda-forge $(PACKAGES_$*) >/dev/null
	touch $@

test: tree hosts $(FIXTURES) $(CHECKS) $(SUMMARISE)
	$(CARGO) build --locked --manifest-path tests/bare-metal/Cargo.toml --target-dir build/bare-metal
	@$(SUMMARISE) $(MAKE) --no-print-directory -s test-programs

# The large groups would starve any test beside them.
test-all: tree hosts old-hosts $(FIXTURES) $(OLD_FIXTURES) $(CHECKS) $(SUMMARISE)
	@$(SUMMARISE) $(MAKE) --no-print-directory -s test-programs large-groups TEST_FLAGS="--include-ignored --skip large_groups:: --skip stacks::"

large-groups:
	$(CARGO) test --locked --workspace --test groups -- --ignored large_groups::

# Many tests spend their time waiting, so more run at once than there are cores.
test-programs: export RUST_TEST_THREADS ?= $(shell expr $$(nproc) + 4)
test-programs:
	RUSTFLAGS="--cfg loom" $(CARGO) test --locked -p putlane-core --test loom --target-dir build/loom
	NCCL_SOCKET_IFNAME=lo UCX_NET_DEVICES=lo $(CARGO) test --locked --workspace --no-fail-fast -- $(TEST_FLAGS)

# Rewrites include/, docs/settings.md and the table of calls in docs/contributing/openmpi.md. `make test-all` fails when they are stale.
generated: $(GENERATED) tree hosts old-hosts $(FAKE_CUDA) $(OPENMPI_CLIENTS) $(OLD_OPENMPI_CLIENTS)
	TEST_REWRITES=1 $(CARGO) test --locked --workspace --test source -- --include-ignored generated::

lint: $(LINTS)
	$(CARGO) fmt --all --check
	$(CARGO) fmt --check --manifest-path tests/bare-metal/Cargo.toml
	$(CARGO) fmt --check --manifest-path tests/fuzz/Cargo.toml
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --manifest-path tests/bare-metal/Cargo.toml --target-dir build/bare-metal -- -D warnings
	RUSTFLAGS="--cfg loom" $(CARGO) clippy --locked -p putlane-core --test loom --target-dir build/loom -- -D warnings
	$(CARGO) deny --locked check licenses
	ruff check . && ruff format --check . && mypy --strict --ignore-missing-imports $$(git ls-files '*.py')

# Builds one test program. `--workspace` gives the crates the features that they have in `make test`, so none is built again.
BUILD_PROGRAM = $(CARGO) test --locked --workspace --test $(1) --no-run --message-format json-render-diagnostics >build/$(1).json
BUILT_PROGRAM = "$$(sed -n 's/.*"executable":"\([^"]*\/deps\/$(1)-[^"]*\)".*/\1/p' build/$(1).json)"

# Everything that `make gpu-test` needs from cargo.
GPU_TESTS := build/gpu-tests/gpu
gpu-tree: tree hosts $(GPU_FIXTURES) $(SUMMARISE)
	$(call BUILD_PROGRAM,gpu)
	rm -rf $(dir $(GPU_TESTS)) && mkdir $(dir $(GPU_TESTS))
	strip -o $(GPU_TESTS) $(call BUILT_PROGRAM,gpu)

# MODULES narrows it to some modules of tests/tests/gpu, and ONLY to the tests whose names contain one of the given words.
# NCCL_LIBRARIES lists the libnccl.so.2 files that the modules named *_release run on. Without it, they take the system's.
gpu-test: $(if $(shell command -v $(CARGO)),gpu-tree) $(GPU_PROGRAMS)
	@MODULES='$(MODULES)' ONLY='$(ONLY)' $(SUMMARISE) tests/scripts/gpu-test $(GPU_TESTS) $(abspath $(NCCL_LIBRARIES))

$(SUMMARISE): tests/src/bin/summarise.rs
	mkdir -p $(@D)
	$(RUSTC) --edition 2024 -O -C strip=symbols -o $@ $<

build/doubles/%.so: tests/doubles/%.c
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -shared -fPIC -o $@ $< -ldl

clean:
	rm -rf build target
