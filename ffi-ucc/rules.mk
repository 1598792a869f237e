INSTALLS += install-ucc
HOSTS += ucc-1.8
OLD_HOSTS += ucc-1.3 ucc-1.4 ucc-1.5 ucc-1.6
$(foreach version,1.3 1.4 1.5 1.6 1.8,$(eval PACKAGES_ucc-$(version) := ucc=$(version)))
# UCX 1.20.0 finds no route over TCP on loopback.
PACKAGES_ucc-1.6 += ucx=1.19
# Stock UCC needs the CUDA runtime to take GPU buffers.
PACKAGES_ucc-1.8 += openmpi cuda-cudart

UCC_GPU_PROGRAMS := $(addprefix build/ucc/1.8/,client client-linked bench)
UCC_PROGRAMS := $(UCC_GPU_PROGRAMS) $(addprefix build/ucc/,1.8/client-mpi 1.8/fault-client fake_stream.so key_audit.so)
# UCC maps memory from 1.5.
OLD_UCC_PROGRAMS := $(addprefix build/ucc/,1.3/old-client 1.4/old-client 1.5/client 1.5/client-linked 1.6/client 1.6/client-linked)
FIXTURES += $(if $(CONDA),$(UCC_PROGRAMS))
OLD_FIXTURES += $(if $(CONDA),$(OLD_UCC_PROGRAMS))
GPU_FIXTURES += $(if $(CONDA),$(UCC_GPU_PROGRAMS))

.PHONY: install-ucc ucc-bench
install-ucc: build
	install -D $(RELEASE)/libputlane_ucc.so $(DEST)/lib/libputlane-ucc.so

# Times our collectives beside libucc's. MEMORY lists the kinds: malloc, shareable, gpu.
ucc-bench: tree build/ucc/1.8/bench
	tests/scripts/ucc-bench $(or $(RANKS),2) $(or $(MEMORY),malloc shareable)

UCC_JOB := $(addprefix tests/clients/ucc/,job.c job.h)
UCC_BUFFERS := $(addprefix tests/clients/ucc/,buffers.c buffers.h memory.c)
UCC_SCENARIOS := $(UCC_JOB) $(UCC_BUFFERS) $(addprefix tests/clients/ucc/,client.c scenarios.h)
UCC_CLIENT := $(UCC_SCENARIOS) $(addprefix tests/clients/ucc/,results.c bad_handles.c failures.c triggered.c fake_stream.h)
UCC_FAULTS := $(UCC_SCENARIOS) $(addprefix tests/clients/ucc/,lost_rank.c resources.c strangers.c)
# Each program finds its host relative to itself, so that the checkout may move.
UCC_LINK = mkdir -p $(@D) && $(CC) $(CFLAGS) $(STRICT) -pthread -isystem .hosts/ucc-$*/include -Iinclude -o $@ \
	$(filter %.c,$^) -L.hosts/ucc-$*/lib -Wl,--allow-shlib-undefined,-rpath,'$$ORIGIN/../../../.hosts/ucc-$*/lib'

build/ucc/fake_stream.so: tests/clients/ucc/fake_stream.h
build/ucc/%.so: tests/clients/ucc/%.c
	mkdir -p $(@D) && $(CC) $(CFLAGS) $(STRICT) -shared -fPIC -o $@ $< -ldl

build/ucc/%/client: $(UCC_CLIENT) tests/clients/ucc/meet_in_file.c .hosts/ucc-%/.complete
	$(UCC_LINK) -lucc -ldl

build/ucc/%/client-linked: $(UCC_CLIENT) tests/clients/ucc/meet_in_file.c .hosts/ucc-%/.complete | tree
	$(UCC_LINK) -L$(TREE)/lib -Wl,-rpath,'$$ORIGIN/../../tree/lib' -lputlane-ucc -lucc -ldl

build/ucc/%/client-mpi: $(UCC_CLIENT) tests/clients/ucc/meet_in_mpi.c .hosts/ucc-%/.complete
	$(UCC_LINK) -lmpi -lucc -ldl

build/ucc/%/fault-client: $(UCC_FAULTS) tests/clients/ucc/meet_in_file.c .hosts/ucc-%/.complete
	$(UCC_LINK) -DFAULT_CLIENT -lucc -ldl

build/ucc/%/old-client: $(UCC_JOB) tests/clients/ucc/old_client.c tests/clients/ucc/meet_in_file.c .hosts/ucc-%/.complete
	$(UCC_LINK) -lucc -ldl

build/ucc/%/bench: $(UCC_JOB) $(UCC_BUFFERS) tests/clients/ucc/bench.c tests/clients/ucc/meet_in_file.c .hosts/ucc-%/.complete
	$(UCC_LINK) -lucc -ldl
