# Builds the examples against an installed putlane, which pkg-config finds or PUTLANE=PREFIX names.
#   make              jacobi-cpu, jacobi-cpu-static and put-latency
#   make jacobi-gpu   needs nvcc and NCCL; NCCL_LIBRARY=PREFIX/lib/libnccl.so.2 names another than the system's
#   make LAUNCH=mpi CC=mpicc   takes the ranks from mpirun; for jacobi-gpu, name MPI's libraries in GPU_LIBS
# From another folder, `make -f` builds there.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
vpath %.c $(HERE)common $(HERE)jacobi $(HERE)latency
vpath %.cu $(HERE)jacobi

LAUNCH ?= fork
NVCC ?= nvcc
NVCCFLAGS ?= -O2 -arch=native
CFLAGS ?= -O2 -g
STRICT := -Wall -Wextra -Werror
ifdef PUTLANE
LIBDIR := $(PUTLANE)/lib
INCLUDES := -I$(PUTLANE)/include
SHARED := -L$(LIBDIR) -lputlane
STATIC := $(LIBDIR)/libputlane.a -pthread -ldl -lm
else
LIBDIR := $(shell pkg-config --variable=libdir putlane)
INCLUDES := $(shell pkg-config --cflags putlane)
SHARED := $(shell pkg-config --libs putlane)
STATIC := $(subst -lputlane,-l:libputlane.a,$(shell pkg-config --static --libs putlane))
endif
ifdef NCCL_LIBRARY
NCCL_INCLUDES := $(addprefix -isystem ,$(filter-out /usr/include,$(abspath $(dir $(NCCL_LIBRARY))../include)))
NCCL_LIBS := -Xlinker $(NCCL_LIBRARY),-rpath,$(dir $(NCCL_LIBRARY))
else
NCCL_LIBS := -lnccl
endif
RPATH ?= $(LIBDIR)
COMMON := common.o launch_$(LAUNCH).o
HEADERS := $(wildcard $(HERE)*/*.h $(HERE)*/*.cuh) $(wildcard $(LIBDIR)/../include/putlane.h)

.PHONY: all
all: jacobi-cpu jacobi-cpu-static put-latency

jacobi-cpu: cpu.o grid.o $(COMMON)
	$(CC) $(LDFLAGS) -o $@ $^ $(SHARED) -Wl,-rpath,'$(RPATH)' $(LDLIBS)

jacobi-cpu-static: cpu.o grid.o $(COMMON) $(LIBDIR)/libputlane.a
	$(CC) $(LDFLAGS) -o $@ $(filter %.o,$^) $(STATIC) $(LDLIBS)

put-latency: latency.o $(COMMON)
	$(CC) $(LDFLAGS) -o $@ $^ $(SHARED) -Wl,-rpath,'$(RPATH)' $(LDLIBS)

jacobi-gpu: gpu.o window.o nccl.o one_sided.o grid.o $(COMMON)
	$(NVCC) -o $@ $^ $(SHARED) -Xlinker -rpath,'$(RPATH)' $(NCCL_LIBS) -ldl $(GPU_LIBS)

%.o: %.c $(HEADERS)
	$(CC) -std=gnu11 $(CPPFLAGS) $(CFLAGS) $(STRICT) $(INCLUDES) -c -o $@ $<

%.o: %.cu $(HEADERS)
	$(NVCC) -std=c++17 $(NVCCFLAGS) $(STRICT:%=-Xcompiler %) $(INCLUDES) $(NCCL_INCLUDES) -c -o $@ $<
