.PHONY: dist
FIXTURES += $(if $(shell command -v python3),dist)
GPU_FIXTURES += dist

# A relocatable tarball and a wheel.
dist: tree
	rm -rf build/dist
	python3 packaging/backend.py $(TREE) build/dist
