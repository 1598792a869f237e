INSTALLS += install-nccl-net
SINGLE_TABLES := $(foreach version,6 7 8 9 10 11 12,build/tables/v$(version)/libnccl-net-putlane.so)
FIXTURES += build/doubles/nccl_identity.so
GPU_FIXTURES += $(SINGLE_TABLES)

.PHONY: install-nccl-net
install-nccl-net: build
	install -D $(RELEASE)/libnccl_net_putlane.so $(DEST)/lib/libnccl-net-putlane.so
	install -d $(DEST)/lib/putlane
	ln -sf ../libnccl-net-putlane.so $(DEST)/lib/putlane/libnccl-net.so
	ln -sf ../libnccl-net-putlane.so $(DEST)/lib/putlane/libnccl-net-putlane.so

# NCCL takes the newest table that it knows, so each older one needs a build of its own to be run at all.
build/tables/%/libnccl-net-putlane.so: tree
	mkdir -p $(@D)
	echo '{ global: ncclNetPlugin_$*; local: *; };' >$(@D)/exports
	$(CC) -shared -s -o $@ -Wl,--version-script=$(@D)/exports,-u,ncclNetPlugin_$*,--gc-sections,-z,nodelete \
		$(RELEASE)/libnccl_net_putlane.a -pthread -ldl -lm

GPU_PROGRAMS += build/gpu/nccl_check build/gpu/nccl_check_linked

build/gpu/nccl_check.o: tests/clients/nccl/nccl_check.cu
	mkdir -p $(@D)
	$(NVCC) -std=c++17 -O2 -arch=native $(STRICT:%=-Xcompiler %) -c -o $@ $<

build/gpu/nccl_check: build/gpu/nccl_check.o
	$(NVCC) -o $@ $< -lnccl

build/gpu/nccl_check_linked: build/gpu/nccl_check.o
	$(NVCC) -o $@ $< -lnccl -L$(TREE)/lib -Xlinker --no-as-needed,-rpath,'$$ORIGIN/../tree/lib' -lnccl-net-putlane
