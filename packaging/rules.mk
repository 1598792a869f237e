.PHONY: packages dist dist-test
FIXTURES += $(if $(shell command -v python3),packages)
GPU_FIXTURES += packages

# A tarball and a wheel of the tree that the tests use. They need the glibc of this machine.
packages: tree
	rm -rf build/packages
	python3 packaging/backend.py $(TREE) build/packages

# The same for any glibc from 2.28, whatever this machine's is. ARCH is x86_64 or aarch64.
ARCH ?= $(shell uname -m)
PACKAGES_manylinux := $(addsuffix =1.94.0,rust rust-std-x86_64-unknown-linux-gnu rust-std-aarch64-unknown-linux-gnu) \
	$(foreach arch,64 aarch64,gcc_impl_linux-$(arch)=14 sysroot_linux-$(arch)=2.28)
MANYLINUX := $(CURDIR)/.hosts/manylinux
DIST_TARGET := $(ARCH)-unknown-linux-gnu
DIST_TOOL := $(ARCH)-conda-linux-gnu-
DIST_TREE := build/$(DIST_TARGET)/tree
FOR_DIST := PATH="$(MANYLINUX)/bin:$$PATH" CARGO_TARGET_DIR=build/manylinux CC_$(subst -,_,$(DIST_TARGET))=$(DIST_TOOL)gcc \
	CARGO_TARGET_$(shell echo $(ARCH) | tr a-z A-Z)_UNKNOWN_LINUX_GNU_LINKER=$(DIST_TOOL)gcc

ifneq ($(CONDA),)
dist: .hosts/manylinux/.complete
	$(if $(filter x86_64 aarch64,$(ARCH)),,$(error ARCH takes x86_64 or aarch64, not $(ARCH)))
	+$(FOR_DIST) $(MAKE) -s install TARGET=$(DIST_TARGET) PREFIX=$(DIST_TREE) DESTDIR= CARGO=cargo RUSTC=rustc \
		TARGET_CC=$(DIST_TOOL)gcc LD=$(DIST_TOOL)ld AR=$(DIST_TOOL)ar OBJCOPY=$(DIST_TOOL)objcopy
	rm -f build/dist/*$(ARCH)*
	$(FOR_DIST) python3 packaging/backend.py $(DIST_TREE) build/dist --arch $(ARCH) --binutils $(DIST_TOOL) --glibc 2.28

# Needs auditwheel, and for another architecture Debian's qemu-user-static.
dist-test: dist tree $(FAKE_CUDA)
	auditwheel show build/dist/*$(ARCH).whl | tr '\n' ' ' | grep -q 'following platform tag: "manylinux_2_28_$(ARCH)"'
	tests/scripts/dist-test $(ARCH)
	[ $(ARCH) != $$(uname -m) ] || TEST_PACKAGES=dist $(CARGO) test --locked --workspace --test hosts packages::the_
else
dist: packages
	@echo 'These need the glibc of this machine. With micromamba, mamba or conda, `make dist` builds for 2.28.'
	rm -rf build/dist && cp -r build/packages build/dist
endif
