INSTALLS += install-nccl
LINTS += lint-nccl-front

# Cargo cannot give a symbol a version, nor leave `std` out of one library in a workspace that unwinds.
FRONT := $(OBJECTS)/front/libputlane-nccl.so
FUNCTIONS := $(OBJECTS)/front/libnccl_functions.rlib
BARE := $(FOR_TARGET) --edition 2024 -O -C panic=abort --out-dir $(OBJECTS)/front
FRONT_FLAGS := $(BARE) --crate-name front --crate-type staticlib --extern nccl_functions=$(FUNCTIONS) ffi-nccl/front/lib.rs

.PHONY: install-nccl lint-nccl-front
install-nccl: build $(FRONT)
	install -D $(RELEASE)/libputlane_collectives.so $(DEST)/lib/libputlane-collectives.so
	install -D -t $(DEST)/lib $(FRONT)

# It is not linked to libc, whose symbols would get the versions of this machine. An old glibc has `dlopen` in libdl.
$(FRONT): $(wildcard ffi-nccl/front/*) $(FUNCTIONS) ffi-nccl/rules.mk
	$(RUSTC) $(FRONT_FLAGS) -C lto -C codegen-units=1 --emit obj,link
	$(TARGET_CC) -shared -nostdlib -o $@ $(@D)/front.o $(@D)/libfront.a -Wl,--no-as-needed -l:libdl.so.2 \
		-Wl,--exclude-libs,ALL,--gc-sections,--version-script,ffi-nccl/front/exports.map,-z,nodelete,-z,now,-soname,$(@F)

$(FUNCTIONS): ffi-nccl/functions/src/lib.rs
	$(RUSTC) $(BARE) --crate-name nccl_functions --crate-type rlib $<

lint-nccl-front: $(FUNCTIONS)
	rustfmt --check --edition 2024 ffi-nccl/front/lib.rs
	clippy-driver $(FRONT_FLAGS) --emit metadata -D warnings -D clippy::undocumented_unsafe_blocks

HOSTS += old-glibc
PACKAGES_old-glibc := --no-deps sysroot_linux-$(if $(filter x86_64,$(shell uname -m)),64,aarch64)=2.17

# Two NCCLs, the second renamed as in a repaired wheel, and a library that is linked to each.
FIXTURES += build/doubles/nccl/caller-of-libnccl.so.2 build/doubles/nccl/caller-of-libnccl-renamed.so.2

build/doubles/nccl/caller-of-%: tests/doubles/nccl.c tests/doubles/nccl_caller.c
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) -shared -fPIC -DNAME='"$*"' -Wl,-soname,$* -o $(@D)/$* $<
	$(CC) $(CFLAGS) $(STRICT) -shared -fPIC -Wl,-rpath,'$$ORIGIN' -o $@ $(word 2,$^) $(@D)/$* -ldl

GPU_PROGRAMS += build/gpu/collectives build/gpu/collectives_linked

build/gpu/collectives.o: tests/clients/nccl/collectives.cu tests/clients/nccl/job.cuh
	mkdir -p $(@D)
	$(NVCC) -std=c++17 $(NVCCFLAGS) $(STRICT:%=-Xcompiler %) -c -o $@ $<

build/gpu/collectives: build/gpu/collectives.o
	$(NVCC) -o $@ $< -lnccl -lcuda

build/gpu/collectives_linked: build/gpu/collectives.o
	$(NVCC) -o $@ $< -L$(TREE)/lib -Xlinker -rpath,'$$ORIGIN/../tree/lib' -lputlane-nccl -lnccl -lcuda
