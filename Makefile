# A front for the CMake presets. Each target first installs what is missing.
JOBS ?= $(shell nproc)
# The interpreter that the wheel and the bundle's Python package are built for.
PYTHON ?= $(CURDIR)/.deps/bin/python

.PHONY: all configure demo test test-engines lint wheel bundle peers sanitize clean
.NOTPARALLEL:

all: configure
	cmake --build --preset default -j $(JOBS) --target hotforge_program

configure:
	@scripts/configure.sh default

demo: all
	@scripts/demo.sh build/hotforge

test: configure
	@scripts/pip.sh tests <tests/python/requirements.txt
	cmake --build --preset default -j $(JOBS)
	ctest --preset default -j $(JOBS)

# The plugins, against the engines' own classes. It needs no GPU, and installs 2 GB more than `test`.
test-engines: configure
	@scripts/pip.sh tests <tests/python/requirements.txt
	cmake --build --preset default -j $(JOBS) --target hotforge_package fake_driver
	scripts/test_engine.sh vllm 0.26.0
	scripts/test_engine.sh vllm 0.36.0
	scripts/test_engine.sh sglang 0.5.17
	scripts/test_engine.sh sglang 1.0.1

lint: all
	@scripts/apt.sh clang-format-14 clang-tidy-22
	cmake --build --preset default -j $(JOBS) --target hotforge_package
	.deps/bin/python scripts/lint.py

wheel:
	@scripts/wheel.sh $(PYTHON)

bundle:
	@scripts/configure.sh default -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build --preset default -j $(JOBS) --target bundle_contents
	rm -rf bundle
	cmake --install build --component bundle --prefix bundle --strip

# The kernels that the benchmarks time beside hotforge's. This is vLLM's last release for PyTorch 2.11.
peers:
	rm -rf .peers
	python3 -m pip install --quiet --no-deps --no-compile --only-binary :all: --target .peers vllm==0.26.0

# Host code alone: no GPU is visible, and there is no Python package, as the interpreter is not instrumented.
sanitize:
	set -e; for preset in asan tsan; do \
	  scripts/configure.sh $$preset -Dnanobind_DIR=; \
	  cmake --build --preset $$preset -j $(JOBS); \
	  ctest --preset $$preset -j $(JOBS); \
	done

clean:
	rm -rf build build-asan build-tsan bundle dist
