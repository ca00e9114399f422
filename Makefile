# Thin covers over the CMake presets. Each installs what it needs first.
.PHONY: demo demo-torch test test-slow test-frameworks test-oldest test-pythons \
        sanitize verify soak docs wheel lint format bench bench-quick gpu-check gpu-build gpu-headers \
        configure peers python announce-test
.NOTPARALLEL:

JOBS ?= $(shell nproc)
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cpp' '*.hpp')
VENV = build/venv
PYTEST = $(VENV)/bin/pytest
NATIVE_TESTS = tests/python --ignore-glob '*/test_loader_*' --ignore tests/python/test_programs.py
export PYTHONPATH := $(CURDIR)/python
# Without bytecode, each import of torch takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

demo: configure
	@cmake --build --preset release --target ringfeed_demo
	@build/release/examples/ringfeed_demo $(ARGS)

demo-torch: python
	@$(VENV)/bin/python examples/python/train_fashion_mnist.py $(ARGS)

announce-test:
	@echo "The first run downloads a compiler, headers and gVisor with apt-get (up to 1 GB installed),"
	@echo "and torch and the test tools with pip (6 GB in $(VENV)). On two cores it takes over ten"
	@echo "minutes, and later runs about seven."

test: announce-test python
	@scripts/install-packages test
	cmake --build --preset release
	scripts/test

test-slow: python
	cmake --build --preset release
	RINGFEED_TEST_HUGE=1 ctest --preset release -R '^channel:'
	RINGFEED_TEST_SEEDS=300 $(PYTEST) -k 'any_arguments or slow' tests/python tests/tools

GROUP = frameworks
test-frameworks: python
	@scripts/python-env $(VENV) $(GROUP)
	@test $(GROUP) != frameworks || scripts/install-s3-server
	$(PYTEST) tests/frameworks $(ARGS)

test-oldest: python
	@scripts/python-env $(VENV)-oldest oldest
	$(VENV)-oldest/bin/pytest -m 'not slow' tests/python/test_loader_*.py tests/python/test_values.py \
	  tests/python/test_share.py tests/python/test_cache.py

test-pythons: python
	cmake --build --preset release
	scripts/test-pythons $(ARGS)

sanitize:
	@scripts/install-packages build python
	@scripts/python-env $(VENV) dev
	for preset in asan tsan; do cmake --preset $$preset && cmake --build --preset $$preset || exit; done
	for preset in asan tsan; do ctest --preset $$preset --parallel $(JOBS) || exit; done
	RINGFEED_BUILD_DIR=build/asan $(PYTEST) --numprocesses 3 -m 'not slow and not unsanitized' tests/tools
	scripts/sanitized-pytest --numprocesses 3 -m 'not slow and not unsanitized' $(NATIVE_TESTS)

verify: python $(if $(ARGS),,sanitize)
	@scripts/install-packages verify
	scripts/verify $(ARGS)

soak: configure
	scripts/soak $(ARGS)

# A broken link, or a public name that is not documented, is a warning and so an error.
docs: python
	@scripts/install-packages docs
	@scripts/python-env $(VENV) docs
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/docs
	@echo "Open build/docs/index.html"

wheel:
	scripts/wheels $(ARGS)

lint: peers python
	@scripts/install-packages lint
	clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy & \
	run-clang-tidy -quiet -extra-arg=-Wno-unknown-warning-option -j $(JOBS) -p build/release; \
	status=$$?; wait $$! && exit $$status

format: python
	@scripts/install-packages lint
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

bench: MODE = --publish
bench-quick: MODE = --quick
bench bench-quick: peers python
	@scripts/python-env $(VENV) peers
	@test $(MODE) = --quick || scripts/install-s3-server
	cmake --build --preset release --target ringfeed_bench
	$(VENV)/bin/python -m bench $(MODE) $(ARGS)

# Fails without a GPU, and needs a python3 that has torch, torchvision and scikit-image. It needs no
# network if `make gpu-headers` has been run and .carried/ is here.
gpu-check gpu-build: export PYTHONPATH := $(PYTHONPATH):$(CURDIR)/.carried/python
gpu-check: gpu-build
	RINGFEED_BUILD=build/gpu python3 -m bench.gpu $(ARGS)

gpu-build:
	@test -d .carried || $(MAKE) gpu-headers
	cmake --preset gpu -DPython_EXECUTABLE=$$(command -v python3)
	cmake --build --preset gpu --parallel $(JOBS)

gpu-headers:
	@scripts/install-packages build python
	scripts/carry-headers .carried

configure:
	@scripts/install-packages build
	@cmake --preset release --log-level=WARNING >/dev/null

peers:
	@scripts/install-packages peers

python:
	@scripts/install-packages build python
	@scripts/python-env $(VENV) dev
	@cmake --preset release --log-level=WARNING -DRINGFEED_BUILD_PYTHON=ON \
	  -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python >/dev/null
	@cmake --build --preset release --target _native native_stub
