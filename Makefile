# Thin covers over the CMake presets. Each installs what it needs first.
.PHONY: demo test sanitize lint format bench gpu-check gpu-headers configure
.NOTPARALLEL:

JOBS ?= $(shell nproc)
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.hpp')

demo: configure
	@cmake --build --preset release --target ringfeed_demo
	@build/release/examples/ringfeed_demo $(ARGS)

test: configure
	cmake --build --preset release
	ctest --preset release

sanitize:
	@scripts/install-packages build
	for preset in asan tsan; do \
	  cmake --preset $$preset && cmake --build --preset $$preset && ctest --preset $$preset || exit; \
	done

lint: configure
	@scripts/install-packages lint
	clang-format --dry-run --Werror $(SOURCES)
	run-clang-tidy -quiet -j $(JOBS) -p build/release

format:
	@scripts/install-packages lint
	clang-format -i $(SOURCES)

bench: configure
	cmake --build --preset release --target ringfeed_bench
	build/release/bench/ringfeed_bench $(ARGS)

# Fails without a GPU. Needs no network if `make gpu-headers` has been run and .carried/ is here.
gpu-check:
	@test -d .carried || scripts/install-packages build
	cmake --preset gpu
	cmake --build --preset gpu --parallel $(JOBS)
	ctest --preset gpu --verbose
	LD_LIBRARY_PATH=.carried/lib:$$LD_LIBRARY_PATH build/gpu/bench/ringfeed_bench $(ARGS)

gpu-headers:
	@scripts/install-packages build
	scripts/carry-headers .carried

configure:
	@scripts/install-packages build
	@cmake --preset release --log-level=WARNING >/dev/null
