# `make demo` and `make test` install what they need into .venv. See docs/development.md.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
# For example TORCH=torch==2.10.0, with another VENV.
TORCH ?=

BIN := $(abspath $(VENV))/bin
BUILD := build/$(notdir $(VENV))
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find core bindings src -name '*.h' -o -name '*.cpp' -o -name '*.py' -o -name '*.txt' \
	-o -name '*.html' -o -name '*.css' -o -name '*.js')
CXX_FILES := $(shell find core bindings tests -name '*.h' -o -name '*.cpp')
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test test-core test-python lint format bench gpu-check gpu-bench clean

setup: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --progress-bar off '.[test]' $(TORCH)
	touch $@

# Installing '.[lint]' would build the core again.
$(VENV)/.linters: pyproject.toml | setup
	sed -n 's/^lint = \[\(.*\)\]/\1/p' pyproject.toml | tr -d , | \
		xargs $(BIN)/python -m pip install --quiet
	touch $@

demo: setup
	$(BIN)/vramgov demo $(ARGS)

test: lint test-core test-python

# For the report's page: the system's Chromium, or else Playwright's own.
$(VENV)/.browser: | setup
	command -v chromium || (apt-get update -qq && apt-get install -y -qq chromium) || \
		playwright install chromium
	touch $@

# Each worker and its children take about 3 GiB. Tests that watch free RAM run alone.
test-python: setup $(VENV)/.browser
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m 'not alone'
	$(BIN)/pytest -q -m alone

test-core: setup
	set -e; for sanitizers in address,undefined thread; do \
		folder=$(BUILD)/$${sanitizers%,*}; \
		cmake -S . -B $$folder -G Ninja -DVRAMGOV_TESTS=ON -DVRAMGOV_SANITIZE=$$sanitizers; \
		cmake --build $$folder -j $(JOBS); \
		ctest --test-dir $$folder --output-on-failure; \
	done

lint: $(VENV)/.linters
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake -S . -B $(BUILD)/tidy -G Ninja -DVRAMGOV_TESTS=ON -DVRAMGOV_PYTHON=ON \
		-DPython_EXECUTABLE=$(BIN)/python
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | \
		xargs -P $(JOBS) -n 4 clang-tidy --quiet -p $(BUILD)/tidy

format: $(VENV)/.linters
	ruff format
	ruff check --fix
	clang-format -i $(CXX_FILES)

bench: setup
	$(BIN)/python benchmarks/run.py $(ARGS)

# These two need no network and no .venv: $(PYTHON) brings torch, the build tools and pytest.
OFFLINE := $(abspath build/offline)

$(OFFLINE)/.installed: $(SOURCES)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
		--target $(OFFLINE) .
	touch $@

gpu-check: $(OFFLINE)/.installed
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "No GPU found.")'
	PYTHONPATH=$(OFFLINE) VRAMGOV_TEST_GPU=real $(PYTHON) -m pytest -q --durations=5

gpu-bench: $(OFFLINE)/.installed
	PYTHONPATH=$(OFFLINE) $(PYTHON) benchmarks/run.py --device cuda $(ARGS)

clean:
	rm -rf build $(VENV)
