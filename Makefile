# `make run` and `make test` work on a fresh clone: each installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
INPUTS := setup.py $(wildcard alfbuf/kernels/*.c alfbuf/kernels/*.h)
ROOT_DIR ?= runs/dqn_cartpole

.PHONY: run test lint docs bench crash sanitize dist

run: $(VENV)/installed
	$(BIN)/alfbuf train --root_dir="$(ROOT_DIR)" $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

crash: $(VENV)/installed-dev
	$(BIN)/python -m tests.crash $(ARGS)

# The tests of the C core and the buffers, on a build with AddressSanitizer and UBSan.
SANITIZED := build/sanitized
sanitize: $(VENV)/installed-dev
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	cp -r alfbuf tests pyproject.toml $(SANITIZED)
	cd $(SANITIZED)/alfbuf/kernels && rm -f *.so && gcc -shared -fPIC -g -O1 -Wall \
	  -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all *.c -o _core.so \
	  -I"$$($(abspath $(BIN))/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc ALFBUF_KERNELS=c \
	  LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest --capture=sys --timeout=900 -k "not plain" \
	  $(or $(ARGS),tests/kernels tests/buffers tests/replay)

dist: $(VENV)/installed-dev
	$(BIN)/python -m build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(INPUTS) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(VENV)/installed-%: $(INPUTS) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@ $(VENV)/installed
