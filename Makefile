PYTHON ?= python3
BIN := .venv/bin
SOURCES := CMakeLists.txt $(wildcard csrc/*)

.PHONY: bench test simulate sanitize lint

bench: .venv/installed
	$(BIN)/python -m bench $(ARGS)

test: .venv/installed
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal --benchmark-disable $(ARGS)

# The compiled Triton kernels' values, on simulated cards. SIMULATOR is the folder that holds the package gpu_sim.
SIMULATOR ?= ../shared
simulate: .venv/installed
	for card in h100 a100; do \
	    GPU_SIM_CARD=$$card PYTHONPATH=$(SIMULATOR) OMP_NUM_THREADS=1 \
	    $(BIN)/python -m pytest -p tests.simulator -n auto --maxprocesses 8 --dist worksteal tests/test_compiled.py $(ARGS) || exit 1; \
	done

# The CPU kernels' tests for each instruction set that this machine runs, under AddressSanitizer and UBSan.
# Python is not built with them, so their run-time is preloaded, and libstdc++ too so that exceptions work.
sanitize: .venv/installed
	$(BIN)/cmake -S . -B build/sanitized -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/sanitized --parallel 3
	$(BIN)/cmake --install build/sanitized --prefix build/sanitized/site
	sets=$$($(BIN)/python -c "import torch; print(*{'AVX512': ['default', 'avx2', 'avx512'], 'AVX2': ['default', 'avx2']}.get(torch.backends.cpu.get_cpu_capability(), ['default']))"); \
	for set in $$sets; do \
	    ATEN_CPU_CAPABILITY=$$set PUKAN_TEST_LIBRARY=build/sanitized/site/_pukan_triton_cpu/$$set.so ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    $(BIN)/python -m pytest -q --capture=sys tests/test_native.py || exit 1; \
	done

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*

.venv/installed: pyproject.toml constraints.txt $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
