INSTALLS += install-c-api
C_API_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
C_API_CALLS := ${shell sed -n 's/^[a-z].*[ *]\(putlane_[a-z_]*\)(.*/\1/p' include/putlane.h}
WITH_PKG_CONFIG := examples build/capi/first $(if $(shell command -v mpicc.openmpi),examples-mpi)
FIXTURES += build/capi/client $(if $(shell command -v pkg-config),$(WITH_PKG_CONFIG))
GPU_FIXTURES += examples build/capi/client
GPU_PROGRAMS += examples-gpu

.PHONY: install-c-api examples examples-mpi examples-gpu jacobi-bench latency-bench
install-c-api: build $(OBJECTS)/capi/libputlane.a
	install -D $(RELEASE)/libputlane_c.so $(DEST)/lib/libputlane.so.1
	ln -sf libputlane.so.1 $(DEST)/lib/libputlane.so
	install -C -D -m 644 -t $(DEST)/lib $(OBJECTS)/capi/libputlane.a
	install -C -D -m 644 -t $(DEST)/include include/putlane.h
	install -d $(DEST)/lib/pkgconfig
	sed 's/@VERSION@/$(C_API_VERSION)/' ffi-putlane/putlane.pc.in >$(DEST)/lib/pkgconfig/putlane.pc

# One object that shows only the header's calls, so that it links beside any other Rust library.
$(OBJECTS)/capi/libputlane.a: build
	mkdir -p $(@D)
	$(LD) -r -S --gc-sections --force-group-allocation $(C_API_CALLS:%=-u %) -o $(@D)/putlane.o $(RELEASE)/libputlane_c.a
	$(OBJCOPY) -R .llvmbc -R .llvmcmd $(C_API_CALLS:%=-G %) $(@D)/putlane.o
	rm -f $@ && $(AR) rcD $@ $(@D)/putlane.o

# These are built as a user builds them, through pkg-config. They find the tree relative to themselves.
IN_TREE := PKG_CONFIG_PATH="$(CURDIR)/$(TREE)/lib/pkgconfig"
EXAMPLES = mkdir -p build/$(1) && $(IN_TREE) $(MAKE) -s -C build/$(1) -f ../../examples/Makefile RPATH='$$$$ORIGIN/../tree/lib'
FIND_TREE = -Wl,-rpath,'$$ORIGIN/../tree/lib'

examples: | tree
	+$(call EXAMPLES,examples)

examples-mpi: | tree
	+$(call EXAMPLES,examples-mpi) jacobi-cpu LAUNCH=mpi CC=mpicc.openmpi

examples-gpu: | $(if $(shell command -v $(CARGO)),tree)
	+$(call EXAMPLES,examples-gpu) jacobi-gpu NVCC="$(NVCC)" PUTLANE=../tree

C_API_CLIENT := $(wildcard tests/clients/capi/*.[ch]) $(addprefix examples/common/,common.c launch_fork.c launch.h)
build/capi/client: $(C_API_CLIENT) include/putlane.h | tree
	$(CC) -std=gnu11 $(CFLAGS) $(STRICT) -pthread -o $@ $(filter %.c,$^) -Iinclude -L$(TREE)/lib -lputlane $(FIND_TREE) -ldl

# The program that the manual opens with.
build/capi/first: docs/c-api.md include/putlane.h | tree
	awk '/^```c$$/ { inside = 1; next } inside && /^```/ { exit } inside' $< >$@.c
	$(CC) -std=c99 $(CFLAGS) $(STRICT) -o $@ $@.c $$($(IN_TREE) pkg-config --cflags --libs putlane) $(FIND_TREE)

# Needs a GPU.
jacobi-bench: examples-gpu
	tests/scripts/with_mps.sh examples/jacobi/compare build/examples-gpu/jacobi-gpu $(TREE)/bin/putlane $(RANKS)

latency-bench: examples .hosts/ucx/.complete
	examples/latency/compare build/examples/put-latency .hosts/ucx/bin/ucx_perftest $(CPUS)
