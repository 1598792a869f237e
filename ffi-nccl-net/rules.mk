INSTALLS += install-nccl-net
SINGLE_TABLES := $(foreach version,6 7 8 9 10 11 12,build/tables/v$(version)/libnccl-net-putlane.so)
FIXTURES += $(patsubst %,build/doubles/%.so,nccl_identity pytorch site_plugin nccl_tls nccl_tls_stripped nccl_without_tls_stripped)
GPU_FIXTURES += $(SINGLE_TABLES)

.PHONY: install-nccl-net
install-nccl-net: build
	install -D $(RELEASE)/libnccl_net_putlane.so $(DEST)/lib/libnccl-net-putlane.so
	install -d $(DEST)/lib/putlane
	ln -sf ../libnccl-net-putlane.so $(DEST)/lib/putlane/libnccl-net.so
	ln -sf ../libnccl-net-putlane.so $(DEST)/lib/putlane/libnccl-net-putlane.so

# The plugin knows PyTorch by this name alone.
build/doubles/pytorch.so:
	mkdir -p $(@D)
	$(CC) -shared -Wl,-soname,libtorch_cuda.so -o $@ -x c /dev/null

build/doubles/nccl_%_stripped.so: tests/doubles/nccl_tls.c
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $(STRICT) $(if $(findstring without,$*),-DWITHOUT_TLS) -s -shared -fPIC -o $@ $<

# NCCL takes the newest table that it knows, so each older one needs a build of its own to be run at all.
build/tables/%/libnccl-net-putlane.so: tree
	mkdir -p $(@D)
	echo '{ global: ncclNetPlugin_$*; local: *; };' >$(@D)/exports
	$(CC) -shared -s -o $@ -Wl,--version-script=$(@D)/exports,-u,ncclNetPlugin_$*,--gc-sections,-z,nodelete \
		$(RELEASE)/libnccl_net_putlane.a -pthread -ldl -lm

GPU_PROGRAMS += build/gpu/nccl_check build/gpu/nccl_check_linked build/gpu/seeded

build/gpu/nccl_check.o: tests/clients/nccl/nccl_check.cu tests/clients/nccl/job.cuh
	mkdir -p $(@D)
	$(NVCC) -std=c++17 $(NVCCFLAGS) $(STRICT:%=-Xcompiler %) -c -o $@ $<

build/gpu/nccl_check: build/gpu/nccl_check.o
	$(NVCC) -o $@ $< -lnccl

build/gpu/nccl_check_linked: build/gpu/nccl_check.o
	$(NVCC) -o $@ $< -lnccl -L$(TREE)/lib -Xlinker --no-as-needed,-rpath,'$$ORIGIN/../tree/lib' -lnccl-net-putlane

build/gpu/seeded: tests/clients/nccl/seeded.cu tests/clients/nccl/job.cuh
	mkdir -p $(@D)
	$(NVCC) -std=c++17 $(NVCCFLAGS) $(STRICT:%=-Xcompiler %) -o $@ $< -lnccl -lcuda

# Kernels that use NCCL's device API are built for each release, with the headers that lie beside its library.
FOR_RELEASES := $(addprefix build/gpu/for,$(abspath $(NCCL_LIBRARIES)))
GPU_PROGRAMS += $(foreach program,windows_check first_window jacobi-gpu,$(FOR_RELEASES:%=%/$(program)))
# They count as the system's, since they raise warnings. Naming the system's own folder would break its order.
RELEASE_HEADERS = $(addprefix -isystem ,$(filter-out /usr/include,$(abspath /$(*D)/../include)))
WITH_RELEASE = mkdir -p $(@D) && $(NVCC) -std=c++17 $(NVCCFLAGS) $(STRICT:%=-Xcompiler %) $(RELEASE_HEADERS) \
	-o $@ $< -Xlinker /$*,-rpath,/$(*D)
WINDOW_HEADERS := $(addprefix tests/clients/nccl/,job.cuh windows.cuh)

build/gpu/for/%/windows_check: tests/clients/nccl/windows_check.cu $(WINDOW_HEADERS)
	$(WITH_RELEASE)

build/gpu/for/%/windows_bench: tests/clients/nccl/windows_bench.cu tests/clients/nccl/many_puts.cuh $(WINDOW_HEADERS)
	$(WITH_RELEASE)

build/gpu/for/%/first_window: build/gpu/first_window.cu
	$(WITH_RELEASE)

# The program that the manual opens with.
build/gpu/first_window.cu: docs/nccl-windows.md
	mkdir -p $(@D)
	awk '/^```cpp$$/ { inside = 1; next } inside && /^```/ { exit } inside' $< >$@

build/gpu/for/%/jacobi-gpu: $(wildcard examples/jacobi/* examples/common/*) | $(if $(shell command -v $(CARGO)),tree)
	mkdir -p $(@D)
	$(MAKE) -s -C $(@D) -f "$(CURDIR)/examples/Makefile" jacobi-gpu NVCC="$(NVCC)" PUTLANE="$(CURDIR)/$(TREE)" NCCL_LIBRARY=/$*

# Needs a GPU, and NCCL 2.30.7 or later in NCCL_LIBRARIES.
.PHONY: windows-bench
windows-bench: $(FOR_RELEASES:%=%/windows_bench) $(FOR_RELEASES:%=%/jacobi-gpu)
	for built in $(or $(FOR_RELEASES),$(error name a libnccl.so.2 in NCCL_LIBRARIES)); do \
		tests/scripts/with_mps.sh tests/scripts/windows-bench $$built/windows_bench $(TREE)/bin/putlane $(RANKS) && \
		ONE_SIDED=1 tests/scripts/with_mps.sh examples/jacobi/compare $$built/jacobi-gpu $(TREE)/bin/putlane $(RANKS) || exit; done
