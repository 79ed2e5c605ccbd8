PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test lint lint-js bench

lab: .venv/.base
	$(BIN)/fluidnb lab

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Node is needed for this check alone.
lint-js:
	npm install --no-package-lock --no-audit --no-fund
	npm run check

bench: .venv/.dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# `make .venv/.peers` adds PyTorch and JAX, for the tests and benchmarks that compare with them.
.venv/.dev .venv/.peers: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
