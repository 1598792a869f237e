FIXTURES += $(if $(CONDA),build/ucc/1.8/together)

build/ucc/%/together: tests/clients/together.c $(UCC_JOB) $(UCC_BUFFERS) tests/clients/ucc/meet_in_mpi.c .hosts/ucc-%/.complete | tree
	$(UCC_LINK) -L$(TREE)/lib -Wl,--no-as-needed,-rpath,'$$ORIGIN/../../tree/lib' \
		-lputlane-ompi -lputlane-ucc -lputlane -lnccl-net-putlane -lmpi -lucc -ldl

# Checks that take too long for CI.
.PHONY: stack-test soak loss-test fuzz asan-test rdma-test bench-links bench-programs bench-all
MINUTES ?= 10
HOST_TRIPLE = $(shell rustc -vV | sed -n 's/^host: //p')

soak: tree hosts $(FAKE_CUDA)
	$(CARGO) run --locked -p putlane-tests --bin soak -- $$(( $(MINUTES) * 60 ))

build/stacks/.complete:
	python3 -m venv $(@D)
	DS_BUILD_OPS=0 $(@D)/bin/pip install -q torch accelerate deepspeed 'ray[train]' pyzmq regex
	$(@D)/bin/pip install -q --no-deps vllm
	touch $@

# Needs root, and Debian's slurmctld, slurmd, slurm-client, pdsh and openmpi-bin.
stack-test: packages build/stacks/.complete $(SUMMARISE)
	$(SUMMARISE) $(if $(shell command -v nvidia-smi),env TEST_NEEDS_GPU=1 tests/scripts/with_mps.sh) \
		$(CARGO) test --locked --workspace --test hosts -- --ignored --test-threads 1 stacks::

loss-test: tree build/capi/client
	TEST_JOBS=$(or $(JOBS),500) $(CARGO) test --locked --workspace --test groups -- lossy::

FUZZ_TARGETS := handles greeting records packets frames settings group puts decode compress
FUZZ_FLAGS := -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)

fuzz: $(FUZZ_TARGETS:%=fuzz-%)

fuzz-%:
	RUSTFLAGS="$(FUZZ_FLAGS)" $(CARGO) build --release --locked --manifest-path tests/fuzz/Cargo.toml \
		--target $(HOST_TRIPLE) --target-dir build/fuzz
	mkdir -p build/fuzz/corpus/$*
	FUZZ_TARGET=$* build/fuzz/$(HOST_TRIPLE)/release/putlane-fuzz build/fuzz/corpus/$* -verbosity=0 -print_final_stats=1 \
		-max_len=512 -max_total_time=$$(( $(MINUTES) * 60 )) -artifact_prefix=build/fuzz/$*-

# The flag is unstable, but every stable toolchain ships the sanitizer's runtime.
ASAN = RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address -Clink-arg=-rdynamic" CARGO_TARGET_DIR=build/asan
# UCX's memory hooks would patch the sanitizer's own, and its few leaks at exit are not ours to fix.
asan-test: tree hosts $(FAKE_CUDA)
	$(ASAN) $(CARGO) build --locked --target $(HOST_TRIPLE) -p putlane-nccl-net
	ln -sfn ../tree/libexec build/asan/libexec
	echo leak:libucs.so >build/asan/suppressions
	$(ASAN) UCX_MEM_EVENTS=n UCX_MEM_MMAP_HOOK_MODE=none LSAN_OPTIONS="suppressions='$(CURDIR)/build/asan/suppressions'" \
		TEST_PLUGIN="$(CURDIR)/build/asan/$(HOST_TRIPLE)/debug/libnccl_net_putlane.so" \
		$(CARGO) test --locked --target $(HOST_TRIPLE) -p putlane-tests --no-fail-fast --test plugin --test groups -- \
		lanes:: lost_peer:: strangers:: ring_records:: tcp_frames:: transforms:: tcp_costs::data_ outages:: mesh:: $(addprefix --skip ,resources:: cuda gpu helper a_failed_)

bench-links: tree
	$(CARGO) run --release --locked -p putlane-tests --bin bench-links -- --data random --sockets 4 --sizes 512K,4M --batches 31

# Everything that `make bench-all` needs from cargo and from the hosts.
bench-programs: tree hosts build/ucc/1.8/bench build/ompi/debian/client
	$(CARGO) build --release --locked -p putlane-tests --bin bench-api --bin bench-ompi
	install -s -D -t build/bench $(RELEASE)/bench-api $(RELEASE)/bench-ompi

# Needs a GPU, and one NCCL of 2.30.7 or later in NCCL_LIBRARIES. SEED draws the sizes, and ONLY names some interfaces.
bench-all: $(if $(shell command -v $(CARGO)),bench-programs) $(FOR_RELEASES:%=%/windows_bench) $(FOR_RELEASES:%=%/jacobi-gpu)
	tests/scripts/with_mps.sh python3 tests/scripts/bench_all.py $(NCCL_LIBRARIES) $(SEED:%=--seed %) $(if $(ONLY),--only $(ONLY))

# UCX's CUDA module links the second name.
PEER_MEMORY := build/doubles/rdma/peer_memory.so
FIXTURES += $(if $(CONDA),$(PEER_MEMORY))
$(PEER_MEMORY): tests/doubles/peer_memory.c .hosts/ucx/.complete
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -isystem .hosts/ucx/include -shared -fPIC -o $@ $< -ldl
	ln -sf $(@F) $(@D)/libnvidia-ml.so.1

# ONLY narrows it to the tests whose names contain one of the given words.
rdma-test: tree hosts $(FIXTURES)
	$(call BUILD_PROGRAM,rdma)
	ONLY='$(ONLY)' tests/rdma/run $(call BUILT_PROGRAM,rdma)
