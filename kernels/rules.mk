# The PTX in kernels/ptx is checked in, so only those who change a kernel need these tools. Another compiler would give
# other PTX. Neither tool needs the C toolchain that its package asks for.
HOSTS += rust ptxas
PACKAGES_rust := --no-deps rust=1.95.0 rust-src=1.95.0
PACKAGES_ptxas := --no-deps cuda-nvcc-tools=13.0
GENERATED += kernels
CHECKS += check-kernels

KERNEL_MODULES := collective2 collective4 collective8 polled strided window
KERNEL_SOURCES := $(wildcard kernels/src/*.rs kernels/src/*/*.rs)
FRESH_PTX := $(KERNEL_MODULES:%=build/kernels/%.ptx)
# Pascal is the oldest GPU that we support, and sm_75 the oldest that this ptxas knows.
GPU_ARCHITECTURES := sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120
NVPTX_FLAGS := --edition 2024 --target nvptx64-nvidia-cuda -C target-cpu=sm_60 -O --sysroot build/kernels
NVPTX_LIBRARIES := build/kernels/lib/rustlib/nvptx64-nvidia-cuda/lib
# The target's intrinsics and calling convention are unstable.
NVPTX_RUSTC := RUSTC_BOOTSTRAP=1 .hosts/rust/bin/rustc $(NVPTX_FLAGS)

.PHONY: kernels check-kernels

kernels: $(FRESH_PTX)
	cp $^ kernels/ptx

# An .extern would fail only when a driver loads the module. Locals and calls need a stack, which our contexts lack.
ifneq ($(CONDA),)
check-kernels: $(FRESH_PTX) .hosts/ptxas/.complete
	RUSTC_BOOTSTRAP=1 .hosts/rust/bin/clippy-driver $(NVPTX_FLAGS) $(KERNEL_MODULES:%=--cfg 'module="%"') -D warnings \
		-D clippy::undocumented_unsafe_blocks --crate-type lib --emit metadata --out-dir build/kernels kernels/src/lib.rs
	! grep -E '\.(extern|local|func)\b' $(FRESH_PTX)
	for module in $(KERNEL_MODULES); do \
		cmp kernels/ptx/$$module.ptx build/kernels/$$module.ptx || { echo 'The PTX is stale: run `make kernels`'; exit 1; }; \
		for gpu in $(GPU_ARCHITECTURES); do \
			.hosts/ptxas/bin/ptxas -arch $$gpu --warn-on-spills --warning-as-error -o build/kernels/$$module.cubin \
				kernels/ptx/$$module.ptx || exit; done; done
else
check-kernels:
	@echo 'SKIPPED check-kernels: install micromamba, mamba or conda, with which `make test` fetches rustc and ptxas'
	@test -z "$$CI"
endif

# rustc wants a compiler_builtins beside core. An empty one will do, since the GPU has an instruction for all that we use.
$(NVPTX_LIBRARIES)/libcore.rlib: .hosts/rust/.complete
	$(NVPTX_RUSTC) --crate-name core --crate-type rlib --cap-lints allow --out-dir $(@D) \
		.hosts/rust/lib/rustlib/src/rust/library/core/src/lib.rs
	echo '#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]' | \
		$(NVPTX_RUSTC) --crate-name compiler_builtins --crate-type rlib --cap-lints allow --out-dir $(@D) -

# Rust cannot state .maxntid, which keeps the driver from giving a thread more registers than a full block may have.
# For the collectives it repeats their `most_threads`.
MOST_THREADS := 1024
build/kernels/collective2.ptx: MOST_THREADS := 768
build/kernels/collective4.ptx: MOST_THREADS := 512
build/kernels/collective8.ptx: MOST_THREADS := 256
# Their warp instructions need PTX 6.0, which rustc warns of. To stay within the registers, they need every call inlined and
# nothing hoisted out of their loop.
build/kernels/collective%.ptx: MODULE_FLAGS := -C target-feature=+ptx60 -A warnings $(addprefix -C llvm-args=, \
	-inline-threshold=100000 -opt-disable=licm -disable-machine-licm -unroll-runtime=false)
build/kernels/%.ptx: $(KERNEL_SOURCES) $(NVPTX_LIBRARIES)/libcore.rlib kernels/rules.mk
	$(NVPTX_RUSTC) --crate-name putlane_kernels --crate-type cdylib -C lto -C codegen-units=1 --cfg 'module="$*"' \
		$(MODULE_FLAGS) --emit asm -o $(@:.ptx=.s) kernels/src/lib.rs
	sed -e '1i // Generated from kernels/src by `make kernels`.' -e '/^\s*\(\/\/.*\)\?$$/d' \
		-e 's/^)$$/)\n.maxntid $(MOST_THREADS)/' $(@:.ptx=.s) >$@

# The fake driver runs the same source on the CPU. It is optimised whatever the profile, as a launch has 8192 threads.
CPU_KERNELS := build/kernels/cpu/libputlane_fake_gpu.a
CPU_RUSTC = $(RUSTC) --edition 2024 -O -C panic=abort -L $(@D) --out-dir $(@D)

$(CPU_KERNELS): $(KERNEL_SOURCES) $(wildcard tests/doubles/cuda/src/*.rs)
	$(CPU_RUSTC) --crate-name putlane_kernels --crate-type rlib kernels/src/lib.rs
	$(CPU_RUSTC) --crate-name putlane_fake_gpu --crate-type staticlib --extern putlane_kernels tests/doubles/cuda/src/lib.rs

# The second lacks what came after CUDA 12.0.
OLD_FAKE_CUDA := build/doubles/cuda-12.0/libcuda.so.1
FIXTURES += $(OLD_FAKE_CUDA)
$(OLD_FAKE_CUDA): DRIVER_FLAGS := -DOLD_DRIVER
$(FAKE_CUDA) $(OLD_FAKE_CUDA): $(wildcard tests/doubles/cuda/*.[ch]) $(CPU_KERNELS)
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) $(DRIVER_FLAGS) -shared -fPIC -pthread -Wl,-Bsymbolic,--exclude-libs,ALL,--gc-sections -o $@ \
		-u begin_launch -u run_launch $(filter-out %.h,$^) -ldl
	ln -sf libcuda.so.1 $(@D)/libcuda.so
