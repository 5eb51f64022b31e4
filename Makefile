PYTHON ?= $(shell python3 -c 'import sys; assert sys.version_info >= (3, 11)' 2>/dev/null && echo python3 || echo python3.11)
VIDEOS ?=
WHEELS ?= .gpu-wheels
REPORT ?= gpu-report.md
GPU_PYTHON ?= python3
GPU_PYTHON_VERSION ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/pip install

.PHONY: demo test test-all lint docs site bench gpu-wheels gpu-check

demo: .venv/.has-run
	$(BIN)/raypipe demo

test: .venv/.has-dev .venv/models/complete
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder -m 'not slow'

test-all: .venv/.has-dev .venv/models/complete
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.has-dev
	$(BIN)/python -m tools.reference
	$(MAKE) site

# This fails on a broken link.
site: .venv/.has-dev
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md docs jobs cluster build/manual
	$(BIN)/mkdocs build

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(VIDEOS)

# Run this where there is a network, for the GPU machine's version of Python.
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary=:all: \
		--python-version $(GPU_PYTHON_VERSION) --platform manylinux2014_x86_64 \
		$(foreach n,17 24 27 28 31 34,--platform manylinux_2_$(n)_x86_64) \
		--requirement benchmarks/gpu-requirements.txt

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(WHEELS) $(REPORT) $(VIDEOS)

# One test needs these, and skips if they cannot be had.
.venv/models/complete: | .venv/.has-dev
	-$(BIN)/python tests/support/models.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-run: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[$*]'
	touch $@ .venv/.has-run
