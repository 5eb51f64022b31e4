PYTHON ?= $(shell python3 -c 'import sys; assert sys.version_info >= (3, 11)' 2>/dev/null && echo python3 || echo python3.11)
VIDEOS ?=
BIN := .venv/bin

.PHONY: demo test test-all lint bench

demo: .venv/.has-run
	$(BIN)/raypipe demo

test: .venv/.has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow'

test-all: .venv/.has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(VIDEOS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[$*]'
	touch $@ .venv/.has-run
