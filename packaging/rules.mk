.PHONY: dist
FIXTURES += dist
GPU_FIXTURES += dist

# A relocatable tarball and a wheel.
dist: tree
	rm -rf build/dist
	python3 packaging/backend.py $(TREE) build/dist
