PYTHON ?= python3
BIN := .venv/bin
# The version that CI runs. callboard itself needs 2.11 or later.
TORCH ?= torch==2.13.0

.PHONY: demo test lint test-kernels gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-kernels: .venv/installed
	$(BIN)/pytest tests/cuda

gpu:
	PYTHONPATH=actors:runtime $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
