INSTALLS += install-ompi
# One for each way in which the shim reaches CUDA. Debian's build is the third.
OPENMPI_HOSTS := openmpi-4.1.6 openmpi-5.0
HOSTS += $(OPENMPI_HOSTS)
OLD_HOSTS += openmpi-4.1.1
PACKAGES_openmpi-4.1.1 := openmpi=4.1.1=hbfc84c5_0
PACKAGES_openmpi-4.1.6 := openmpi=4.1.6=hc5af2df_101
PACKAGES_openmpi-5.0 := openmpi=5.0.11=hee33aa4_0
DEBIAN_MPICC := $(shell command -v mpicc.openmpi)
OPENMPI_CLIENTS_OF = $(if $(CONDA),$(foreach host,$(1),$(addprefix build/ompi/$(host)/,client linked calls)))
OLD_OPENMPI_CLIENTS := $(call OPENMPI_CLIENTS_OF,openmpi-4.1.1)
OPENMPI_CLIENTS := $(call OPENMPI_CLIENTS_OF,$(OPENMPI_HOSTS))
OPENMPI_CLIENTS += $(if $(CONDA),build/ompi/openmpi-4.1.6/linked-late)
OPENMPI_CLIENTS += $(if $(DEBIAN_MPICC),$(addprefix build/ompi/debian/,client calls fortran))
FIXTURES += $(OPENMPI_CLIENTS) build/doubles/unknown_openmpi.so build/doubles/mpi_profiler.so
OLD_FIXTURES += $(OLD_OPENMPI_CLIENTS)
GPU_FIXTURES += $(OPENMPI_CLIENTS) $(OLD_OPENMPI_CLIENTS) build/doubles/count_allocations.so

.PHONY: install-ompi bench-ompi
install-ompi: build
	install -D $(RELEASE)/libputlane_ompi.so $(DEST)/lib/libputlane-ompi.so

# Needs a GPU.
bench-ompi: tree hosts $(OPENMPI_CLIENTS)
	$(CARGO) run --locked -p putlane-tests --bin bench-ompi messages
	$(CARGO) run --locked -p putlane-tests --bin bench-ompi host
	tests/scripts/with_mps.sh $(CARGO) run --locked -p putlane-tests --bin bench-ompi collectives

OPENMPI_SOURCES := $(wildcard tests/clients/ompi/*.[ch])
OPENMPI_SHARED := $(addprefix tests/clients/ompi/,client.h memory.c random_types.c)
OPENMPI_CALLS := $(wildcard tests/clients/ompi/calls/*.[ch]) $(OPENMPI_SHARED) build/ompi/exceptions.o
OPENMPI_CC = mkdir -p $(@D) && $(CC) -std=gnu11 -D_GNU_SOURCE $(CFLAGS) $(STRICT) -pthread -o $@ $(filter %.c,$^) -ldl
OPENMPI_LIBMPI = -isystem .hosts/$*/include -L.hosts/$*/lib -Wl,--allow-shlib-undefined -lmpi
OPENMPI_DEBIAN = $$($(DEBIAN_MPICC) --showme:compile) $$($(DEBIAN_MPICC) --showme:link)
OPENMPI_EXCEPTIONS := -fexceptions build/ompi/exceptions.o -lstdc++
OPENMPI_SHIM := -L$(TREE)/lib -Wl,--no-as-needed -lputlane-ompi

build/ompi/debian/client: $(OPENMPI_SOURCES)
	$(OPENMPI_CC) $(OPENMPI_DEBIAN)

build/ompi/exceptions.o: tests/clients/ompi/calls/exceptions.cc
	mkdir -p $(@D) && $(CXX) $(CFLAGS) $(STRICT) -fPIC -c -o $@ $<

build/ompi/debian/calls: $(OPENMPI_CALLS)
	$(OPENMPI_CC) $(OPENMPI_EXCEPTIONS) $(OPENMPI_DEBIAN)

build/ompi/debian/fortran: tests/clients/ompi/fortran.f90
	mkdir -p $(@D) && mpifort.openmpi -O1 $(STRICT) -o $@ $< -L$(dir $(FAKE_CUDA)) -l:libcuda.so.1
build/ompi/debian/fortran: | $(FAKE_CUDA)

build/ompi/%/calls: $(OPENMPI_CALLS) .hosts/%/.complete
	$(OPENMPI_CC) $(OPENMPI_EXCEPTIONS) $(OPENMPI_LIBMPI)

build/ompi/%/client: $(OPENMPI_SOURCES) .hosts/%/.complete
	$(OPENMPI_CC) $(OPENMPI_LIBMPI)

build/ompi/%/linked: $(OPENMPI_SOURCES) .hosts/%/.complete | tree
	$(OPENMPI_CC) $(OPENMPI_SHIM) $(OPENMPI_LIBMPI)

# The wrong order, which the shim must report.
build/ompi/%/linked-late: $(OPENMPI_SOURCES) .hosts/%/.complete | tree
	$(OPENMPI_CC) $(OPENMPI_LIBMPI) $(OPENMPI_SHIM)
