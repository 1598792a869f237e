PREFIX ?= /usr/local
CARGO ?= cargo
RUSTC ?= rustc
NVCC ?= nvcc
NVCCFLAGS ?= -O2 -arch=native
CFLAGS ?= -O2 -g
STRICT := -Wall -Wextra -Werror
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
DEST = "$(DESTDIR)$(PREFIX)"
# The tests and the demo run against this installation.
TREE := build/tree
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

# Each shim's rules.mk adds to these.
#   INSTALLS      targets that install its files under $(DEST)
#   HOSTS         real hosts: .hosts/NAME gets the conda-forge packages in PACKAGES_NAME
#   FIXTURES      what `make test` builds besides the tree
#   GPU_FIXTURES  what `make gpu-tree` builds, where there is cargo
#   GPU_PROGRAMS  what `make gpu-test` builds, where there is nvcc
HOSTS := ucx
PACKAGES_ucx := ucx=1.22
SUMMARISE := build/summarise
FAKE_CUDA := build/doubles/cuda/libcuda.so.1
FIXTURES := $(FAKE_CUDA) build/doubles/count_allocations.so

.PHONY: build install tree demo hosts test test-programs generated lint gpu-tree gpu-test gpu-test-programs clean

build:
	$(CARGO) build --release --locked --workspace --exclude putlane-tests

include $(wildcard ffi-*/rules.mk) packaging/rules.mk tests/rules.mk

install: build $(INSTALLS)
	install -D -t $(DEST)/bin $(RELEASE)/putlane
	install -D -t $(DEST)/libexec $(RELEASE)/putlane-helper
	install -D -t $(DEST)/include/putlane -m 644 include/putlane/*.h

tree:
	@$(MAKE) --no-print-directory -s install PREFIX=$(TREE) DESTDIR=

demo: tree
	$(TREE)/bin/putlane bench

hosts: $(if $(CONDA),$(HOSTS:%=.hosts/%/.complete))

.hosts/%/.complete:
	rm -rf $(@D)
	$(CONDA) create -y -q -p "$(CURDIR)/$(@D)" --override-channels -c conda-forge $(PACKAGES_$*) >/dev/null
	touch $@

test: tree hosts $(FIXTURES) $(SUMMARISE)
	$(CARGO) build --locked --manifest-path tests/bare-metal/Cargo.toml --target-dir build/bare-metal
	@$(SUMMARISE) $(MAKE) --no-print-directory -s test-programs

test-programs:
	RUSTFLAGS="--cfg loom" $(CARGO) test --locked -p putlane-core --test loom --target-dir build/loom
	NCCL_SOCKET_IFNAME=lo UCX_NET_DEVICES=lo $(CARGO) test --locked --workspace --no-fail-fast

# Rewrites include/, docs/settings.md and the table of calls in docs/openmpi.md. `make test` fails when they are stale.
generated: tree hosts $(FAKE_CUDA) $(OPENMPI_CLIENTS)
	TEST_REWRITES=1 $(CARGO) test --locked -p putlane-tests --test generated

lint:
	$(CARGO) fmt --all --check
	$(CARGO) fmt --check --manifest-path tests/bare-metal/Cargo.toml
	$(CARGO) fmt --check --manifest-path tests/fuzz/Cargo.toml
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --manifest-path tests/bare-metal/Cargo.toml --target-dir build/bare-metal -- -D warnings
	RUSTFLAGS="--cfg loom" $(CARGO) clippy --locked -p putlane-core --test loom --target-dir build/loom -- -D warnings
	$(CARGO) deny --locked check licenses
	ruff check . && ruff format --check . && mypy --strict --ignore-missing-imports $$(git ls-files '*.py')

# Everything that `make gpu-test` needs from cargo. The test programs are those named tests/tests/gpu_*.rs.
gpu-tree: tree $(GPU_FIXTURES) $(SUMMARISE)
	rm -rf build/gpu-tests && mkdir -p build/gpu-tests
	$(CARGO) test --locked -p putlane-tests --test 'gpu_*' --no-run --message-format json >build/gpu-tests.json
	for program in $$(sed -n 's/.*"executable":"\([^"]*\/gpu_[^"]*\)".*/\1/p' build/gpu-tests.json); do \
		name=$${program##*/}; strip -o build/gpu-tests/$${name%-*} $$program || exit; done

# PROGRAMS narrows it to some test programs, and ONLY to the tests whose names contain one of the given words.
# NCCL_LIBRARIES lists the libnccl.so.2 files that the programs named *_release run on. Without it, they take the system's.
PROGRAMS ?= gpu_*
gpu-test: $(if $(shell command -v $(CARGO)),gpu-tree) $(GPU_PROGRAMS)
	@$(SUMMARISE) $(MAKE) --no-print-directory -s gpu-test-programs

gpu-test-programs:
	failed=0; for program in $(PROGRAMS:%=build/gpu-tests/%); do \
		case $$program in */gpu_mps_*) under=tests/scripts/with_mps.sh;; *) under=;; esac; \
		case $$program in *_release) set -- $(or $(abspath $(NCCL_LIBRARIES)),"");; *) set -- "";; esac; \
		for library; do echo "Running $$program $$library"; \
			TEST_NEEDS_GPU=1 TEST_NCCL=$$library $$under $$program --test-threads 4 $(ONLY) || failed=1; done; \
	done; exit $$failed

$(SUMMARISE): tests/src/bin/summarise.rs
	mkdir -p $(@D)
	$(RUSTC) --edition 2024 -O -C strip=symbols -o $@ $<

$(FAKE_CUDA): $(wildcard tests/doubles/cuda/*)
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -shared -fPIC -pthread -Wl,-Bsymbolic -o $@ $(filter %.c,$^)
	ln -sf libcuda.so.1 $(@D)/libcuda.so

build/doubles/%.so: tests/doubles/%.c
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -shared -fPIC -o $@ $< -ldl

clean:
	rm -rf build target
