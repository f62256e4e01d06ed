# `make run` and `make test` work on a fresh clone: each installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
INPUTS := setup.py build_backend.py $(shell find alfbuf -name '*.[ch]')
ROOT_DIR ?= runs/dqn_cartpole

.PHONY: run test lint docs bench crash overrun fuzz sanitize tsan dist portable windows installs
.PHONY: lerobot lerobot-bench rlds
.PHONY: gpu in-place gpu-tests gpu-training gpu-examples gpu-bench cores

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

# With the Python that has a CUDA build of torch. These install nothing, so they need no network.
# A part that fails does not stop those after it.
gpu:
	$(MAKE) -k gpu-tests gpu-training gpu-examples gpu-bench

in-place:
	$(PYTHON) setup.py -q build_ext --inplace

gpu-tests: in-place
	$(PYTHON) -m pytest -q -m cuda tests/engine/gpu

gpu-training: in-place
	if $(PYTHON) -c "import gin, gymnasium, tqdm" 2>/dev/null; then $(PYTHON) -m pytest -q -m cuda tests/experiments/test_device.py; fi

gpu-examples: in-place
	PYTHONPATH=. $(PYTHON) examples/resets_in_place.py
	PYTHONPATH=. $(PYTHON) examples/one_graph.py
	PYTHONPATH=. $(PYTHON) examples/gpu_simulator.py
	PYTHONPATH=. $(PYTHON) examples/population.py

gpu-bench: in-place
	$(PYTHON) -m benchmarks.cuda $(ARGS)

# The rows whose targets need 16 cores.
cores: in-place
	$(PYTHON) -m benchmarks scaling $(ARGS)
	$(PYTHON) -m benchmarks vector_env

crash: $(VENV)/installed-dev
	$(BIN)/python -m tests.crash $(ARGS)
	$(BIN)/python -m tests.curating

overrun: $(VENV)/installed-dev
	$(BIN)/python -m tests.overrun $(ARGS)

fuzz: $(VENV)/installed-dev
	$(BIN)/python -m tests.fuzz $(or $(ARGS),--count 50000)

# Tests on a copy of the tree whose C is built with sanitizers: $(call sanitized,which,library,tests).
define sanitized
	rm -rf build/$@ && mkdir -p build/$@
	cp -r alfbuf tests pyproject.toml build/$@
	cd build/$@/alfbuf && for module in system/_native engine/native/_host; do \
	  rm -f $$module*.so && gcc -shared -fPIC -g -O1 -Wall -Wno-tsan -fvisibility=hidden \
	    -ffp-contract=off -fsanitize=$1 -fno-sanitize-recover=all $$(dirname $$module)/*.c -o $$module.so \
	    -I"$$($(abspath $(BIN))/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" || exit; \
	done
	cd build/$@ && ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
	  PYTHONMALLOC=malloc ALFBUF_KERNELS=c \
	  LD_PRELOAD="$$(gcc -print-file-name=$2) $$(gcc -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest --capture=sys --timeout=900 $(or $(ARGS),$3)
endef
BOTH := address,undefined
ONE_PROCESS := --ignore=tests/buffers/processes --ignore=tests/engine/gpu

sanitize: $(VENV)/installed-dev
	$(call sanitized,$(BOTH),libasan.so,-k "not plain" tests/engine tests/buffers tests/replay \
	  tests/video tests/formats/test_read_only.py $(ONE_PROCESS))

tsan: $(VENV)/installed-dev
	$(call sanitized,thread,libtsan.so,-k "threads and not plain" tests/buffers/processes)

# Beside the real LeRobot and TensorFlow Datasets, each in an environment of its own.
# The first needs micromamba, for Python 3.12 and the FFmpeg that torchcodec decodes with.
LEROBOT := build/lerobot/bin/python
TFDS := build/tfds/bin/python

lerobot: build/lerobot/installed
	HF_HUB_OFFLINE=1 $(LEROBOT) -m pytest tests/peers/with_lerobot.py $(ARGS)

lerobot-bench: build/lerobot/installed
	HF_HUB_OFFLINE=1 $(LEROBOT) -m benchmarks.video $(ARGS)

rlds: build/tfds/installed $(VENV)/installed-dev
	TFDS_PYTHON=$(TFDS) $(BIN)/python -m pytest tests/peers/with_tfds.py $(ARGS)

$(LEROBOT):
	micromamba create -y -p build/lerobot -c conda-forge python=3.12 pip pytorch-cpu torchvision torchcodec

build/lerobot/installed: $(INPUTS) | $(LEROBOT)
	$(LEROBOT) -m pip install -q "lerobot[training]==0.7.1" hypothesis psutil pytest pytest-timeout -e ".[lerobot]"
	touch $@

build/tfds/installed:
	$(PYTHON) -m venv build/tfds
	$(TFDS) -m pip install -q importlib_resources pillow tensorflow-cpu tensorflow-datasets
	touch $@

dist: $(VENV)/installed-dev
	$(BIN)/python -m build

installs: $(VENV)/installed-dev
	$(BIN)/python -m tests.platforms.installs $(TORCH)

# $(ON) macos COMMAND runs it on that simulated system.
ON := $(BIN)/python -m tests.platforms

portable: $(VENV)/installed-dev
	$(ON) macos $(BIN)/python -m pytest \
	  $(or $(ARGS),$(addprefix tests/,system ipc store formats buffers/processes envs collect))
	$(ON) macos $(MAKE) crash ARGS=

windows: $(VENV)/installed-dev
	$(ON) windows $(BIN)/python -m pytest \
	  $(or $(ARGS),$(addprefix tests/,nest engine formats buffers replay files feeding datasets \
	  adapters released) $(ONE_PROCESS))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(INPUTS) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

$(VENV)/installed-%: $(INPUTS) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@ $(VENV)/installed
