INSTALLS += install-nccl

.PHONY: install-nccl
install-nccl: build
	install -D $(RELEASE)/libputlane_nccl.so $(DEST)/lib/libputlane-nccl.so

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
