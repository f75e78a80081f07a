PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
SOURCES := CMakeLists.txt $(wildcard csrc/*)
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal
# Several test processes share the cores, so an idle thread must sleep rather than spin.
SHARING := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive
# If the environment forbade bytecode, as many containers do, each test process would take 20 seconds to import torch.
unexport PYTHONDONTWRITEBYTECODE
# One build folder serves the editable install and the wheel, so the C++ is compiled once.
SHARED_BUILD := --no-build-isolation --config-settings build-dir=build/kernels

.PHONY: bench test machine-code without-compiler wheel oldest simulate sanitize lint

bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)

test: .venv/installed
	$(SHARING) $(BIN)/python $(PYTEST) --benchmark-disable --ignore tests/test_manual.py --ignore tests/test_machine_code.py $(ARGS)

# What Triton compiles for real GPUs: registers, spills and races. Compiling takes minutes.
machine-code: .venv/installed
	$(SHARING) $(BIN)/python $(PYTEST) tests/test_machine_code.py $(ARGS)

# The package as users install it, on the oldest supported versions. It is first built with no compiler and given only
# its required dependencies; then the real wheel replaces it.
OLDEST := build/oldest
OLDEST_INSTALL := $(OLDEST)/bin/pip install --quiet --no-compile --no-cache-dir --constraint constraints-oldest.txt
without-compiler:
	$(PYTHON) -m venv --clear $(OLDEST)
	CXX=no-such-compiler $(OLDEST_INSTALL) . pytest
	cd $(OLDEST) && $(SHARING) bin/python -m pukan_triton | grep "the CPU kernels were not built"
	$(SHARING) $(OLDEST)/bin/python -m pytest tests/test_manual.py -k README
wheel: without-compiler .venv/installed
	$(OLDEST)/bin/pip uninstall --quiet --yes pukan_triton
	$(BIN)/pip wheel --quiet $(SHARED_BUILD) --no-deps --wheel-dir $(OLDEST)/dist .
	$(OLDEST_INSTALL) "$$(ls $(OLDEST)/dist/*.whl)[test]"
	cd $(OLDEST) && $(SHARING) bin/python -m pukan_triton | grep "^| native "
	$(SHARING) $(OLDEST)/bin/python $(PYTEST) tests/test_manual.py

# The main tests on those versions: the ones that lean most on torch and Triton. The manual's programs cover the tools.
MAIN_TESTS := accelerate checkpoints conv derivatives hosts stacks tracing transforms triton values
oldest: wheel
	$(SHARING) $(OLDEST)/bin/python $(PYTEST) --benchmark-disable --disable-warnings $(MAIN_TESTS:%=tests/test_%.py) $(ARGS)

# The compiled Triton kernels' values, on simulated cards; the A100 takes every third test, to save time.
# SIMULATOR is the folder that holds the package gpu_sim.
SIMULATOR ?= ../shared
CARDS ?= h100:0/1 a100:0/3
simulate: .venv/installed
	for run in $(CARDS); do \
	    GPU_SIM_CARD=$${run%:*} PYTHONPATH=$(SIMULATOR) OMP_NUM_THREADS=1 \
	    $(BIN)/python $(PYTEST) -p tests.simulator tests/test_compiled.py --triton-share=$${run#*:} $(ARGS) || exit 1; \
	done

# The CPU kernels' tests for each instruction set that this machine runs, under AddressSanitizer and UBSan.
# Python is not built with them, so their run-time is preloaded, and libstdc++ too so that exceptions work.
RUNNABLE = $(shell $(BIN)/python -c "import torch; print(*{'AVX512': ['default', 'avx2', 'avx512'], 'AVX2': ['default', 'avx2']}.get(torch.backends.cpu.get_cpu_capability(), ['default']))")
SETS = $(RUNNABLE)
unexport SETS  # or every recipe would ask torch, even before it is installed
sanitize: .venv/installed
	$(BIN)/cmake -S . -B build/sanitized -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	for set in $(SETS); do \
	    $(BIN)/cmake --build build/sanitized --target $$set && \
	    ATEN_CPU_CAPABILITY=$$set PUKAN_TEST_LIBRARY=build/sanitized/$$set.so ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    $(SHARING) $(BIN)/python -m pytest -q --capture=sys tests/test_native.py || exit 1; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*

.venv/installed: .python-version pyproject.toml constraints.txt $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet cmake ninja scikit-build-core
	$(BIN)/pip install --quiet --no-compile $(SHARED_BUILD) --constraint constraints.txt --editable '.[dev]'
	touch $@
