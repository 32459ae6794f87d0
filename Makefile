# Needs a C compiler and Python 3.11 or later. All else is installed into $(VENV).
#
#   make demo      move arrays between two processes
#   make test      the C tests, then the Python tests, each JOBS at a time
#   make test-peers  the layers' tests, on the real libraries (LIBRARIES: nixl, starway, xoscar, ucp)
#   make test-engines  real engines, on their own library and on its layer (ENGINES: vllm, xinference)
#   make test-rdma   messages, regions and collectives over Soft-RoCE, in QEMU (or those in ARGS)
#   make test-aarch64  the C tests, in QEMU (needs gcc-aarch64-linux-gnu and qemu-user)
#   make test-cuda  the GPU tests, on a real GPU (`make test` runs them on a stand-in driver)
#   make cuda-bundle  those tests and the benchmarks, for a GPU machine that has no network
#   make soak      the chaos tests, side by side, for MINUTES
#   make sanitize  the C tests, under ASan with UBSan and under TSan
#   make fuzz      each fuzz target, for SECONDS (needs FUZZ_CC, a clang with libFuzzer)
#   make compare   measure towline beside its peers (ARGS are passed to bench/compare.py)
#   make instructions  count those of a small message, and fail if they grew (needs valgrind)
#   make docs      the manual and the reference, as a site in build/docs/html
#   make lint      formatters, linters and the type checker
#   make format    rewrite the code as the formatters want it

PYTHON ?= python3
VENV ?= .venv
BUNDLE_PYTHON ?= python3.12
JOBS ?= 4
MINUTES ?= 20
LIBRARIES ?= starway
ENGINES ?= vllm xinference
SECONDS ?= 3
FUZZ_CC ?= clang-14
# Of optimisation, in the builds with sanitizers.
LEVEL ?= -Og
# clang-tidy's analyzer gives up on a function after this many.
STATES ?= 75000
BUILD := build/c
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start hundreds of interpreters, which would each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
QUICK_PIP := python -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST := $(BIN)/python -m pytest
# A file stays with one worker, so that its tests can share processes and memory is not outgrown.
TOGETHER := $(PYTEST) --numprocesses $(JOBS) --dist loadfile --max-worker-restart 0
CTEST := $(BIN)/ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir
TIDY := $(BIN)/clang-tidy --quiet -p $(BUILD) \
    $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(STATES))
ONLY_LOOPBACK := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -

# Folders count as sources, so that removing a file reinstalls too.
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find cmake include src python -name __pycache__ -prune -o -print)
C_FILES := $(shell find include src python tests examples bench -name '*.[ch]')

.PHONY: demo test test-c test-together test-alone test-peers test-rdma soak sanitize fuzz compare \
    test-engines test-cuda cuda-bundle instructions docs lint format configure clean test-aarch64
.NOTPARALLEL:

demo: $(VENV)/.installed
	$(BIN)/python examples/messaging.py
	$(BIN)/towline bench pingpong large-array kv-read --sizes 8,1MiB,64MiB

test: test-c test-together test-alone

test-c: configure
	$(BIN)/cmake --build $(BUILD)
	$(CTEST) $(BUILD)

test-together: $(VENV)/.tools $(VENV)/.installed
	$(TOGETHER) -m 'not alone'

test-alone: $(VENV)/.tools $(VENV)/.installed
	$(PYTEST) -m alone

# Each library has an environment of its own, and a network with only lo. Starway needs a newer
# UCX than Debian's.
test-peers: $(LIBRARIES:%=build/real-%/.installed)
	for library in $(LIBRARIES); do \
	    REAL_LIBRARY=$$library STARWAY_USE_SYSTEM_UCX=false $(ONLY_LOOPBACK) \
	    build/real-$$library/bin/python -m pytest -m 'not ours' \
	        tests/compat/test_$$library*.py $(ARGS) || exit; \
	done

# Each engine has an environment of its own too. Models are downloaded before the network is gone.
test-engines: $(ENGINES:%=build/engine-%/.packages) $(ENGINES:%=build/engine-%/.installed)
	for engine in $(ENGINES); do \
	    build/engine-$$engine/bin/python tests/engines/models.py && \
	    ENGINE=$$engine $(ONLY_LOOPBACK) \
	    build/engine-$$engine/bin/python -m pytest tests/engines $(ARGS) || exit; \
	done

RDMA_TESTS := tests/rdma tests/regions tests/groups \
    $(patsubst %,tests/cuda/test_gpu_%.py,direct messages regions) \
    $(patsubst %,tests/messages/test_%.py,messaging sizes frozen_transfers moving_transfers) \
    $(patsubst %,tests/connections/test_%.py,closing lost_peers) tests/diagnostics/test_stats.py

test-rdma: $(VENV)/.tools $(VENV)/.installed
	PYTHON=$(BIN)/python tests/rdma/run.sh $(or $(ARGS),$(RDMA_TESTS)) $(if $(MARKS),-m '$(MARKS)')

test-aarch64: $(VENV)/.tools
	$(BIN)/cmake -S . -B build/aarch64 -G Ninja --log-level=WARNING -DTOWLINE_DEVELOP=ON \
	    -DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake -DCMAKE_C_FLAGS_RELWITHDEBINFO='-O2 -g1'
	$(BIN)/cmake --build build/aarch64 --target c_tests c_faults
	$(CTEST) build/aarch64 $(ARGS)

test-cuda: $(VENV)/.tools $(VENV)/.installed
	TOWLINE_TEST_GPU=1 $(PYTEST) -m 'not stand_in' tests/cuda $(ARGS)

cuda-bundle:
	tests/cuda/bundle.sh $(BUNDLE_PYTHON) build/towline-cuda.tar

soak: $(VENV)/.tools $(VENV)/.installed
	find tests -name 'test_*chaos.py' | TOWLINE_SOAK=$(MINUTES) xargs -n 1 -P 0 $(PYTEST) --capture=no

# $(call instrumented,FOLDER,SANITIZERS,TARGETS,MORE OPTIONS)
instrumented = $(BIN)/cmake -S . -B $1 -G Ninja --log-level=WARNING -Wno-unused-cli \
    -DTOWLINE_DEVELOP=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG='$(LEVEL) -g1' \
    -DTOWLINE_SANITIZE=$2 -DPython_EXECUTABLE=$(BIN)/python $4 && $(BIN)/cmake --build $1 --target $3
comma := ,

sanitize: $(VENV)/.tools
	$(call instrumented,build/address,address$(comma)undefined,c_tests c_faults)
	$(CTEST) build/address
	$(call instrumented,build/thread,thread,c_tests c_faults)
	$(CTEST) build/thread

fuzz: $(VENV)/.tools
	$(call instrumented,build/fuzz,fuzzer-no-link$(comma)address$(comma)undefined,fuzzers,\
	    -DCMAKE_C_COMPILER=$(FUZZ_CC))
	tests/fuzz/run.sh build/fuzz/tests/fuzz $(SECONDS)

compare: $(VENV)/.tools $(VENV)/.installed
	$(BIN)/cmake -S . -B build/release -G Ninja --log-level=WARNING -DTOWLINE_DEVELOP=ON \
	    -DCMAKE_BUILD_TYPE=Release
	$(BIN)/cmake --build build/release --target pingpong
	TOWLINE_BUILD_DIR=build/release $(BIN)/python bench/compare.py $(ARGS)

instructions: configure $(VENV)/.installed
	$(BIN)/cmake --build $(BUILD) --target instructions
	$(BIN)/python bench/instructions.py $(BUILD)/bench/instructions

docs: build/docs/tools/.installed $(VENV)/.installed
	PYTHONPATH=build/docs/tools $(BIN)/python docs/site/build.py build/docs

lint: configure $(VENV)/.installed
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict python/towline
	printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -n 4 -P $$(nproc) $(TIDY)

format: $(VENV)/.tools
	$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

configure: $(VENV)/.tools
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DTOWLINE_DEVELOP=ON \
	    -DTOWLINE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_EXPORT_COMPILE_COMMANDS=ON

clean:
	rm -rf build $(VENV)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(VENV)/pyvenv.cfg
	$(PIP) .
	touch $@

$(VENV)/.tools: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) '.[dev]'
	touch $@ $(VENV)/.installed

# The site's tools stay out of $(VENV), so that they change nothing that the tests run on.
build/docs/tools/.installed: docs/site/requirements.txt | $(VENV)/pyvenv.cfg
	rm -rf $(@D)
	$(BIN)/$(QUICK_PIP) --no-deps --target $(@D) -r $<
	touch $@

# towline is there for the tests' harness.
build/real-%/.installed: tests/compat/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check '.[test]' -r $<
	touch $@

# An engine's requirements are a complete list, so that it can leave out what the tests never use.
build/engine-%/.packages: tests/engines/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(QUICK_PIP) torch==2.13.0
	for list in tests/engines/requirements-$**.txt; do \
	    $(@D)/bin/$(QUICK_PIP) --no-deps -r $$list || exit; \
	done
	touch $@

build/engine-%/.installed: $(SOURCES) build/engine-%/.packages
	$(@D)/bin/$(QUICK_PIP) --no-warn-conflicts '.[test]'
	touch $@
