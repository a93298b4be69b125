PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Jaeger and the Collector are built once and kept outside the checkout.
export CALLRECEIPT_TEST_BIN ?= $(HOME)/.cache/otel-callreceipt/bin

.PHONY: demo test lint backends

demo: $(VENV)/.base
	$(BIN)/callreceipt demo

# Tests of a program that is not installed (PostgreSQL, Jaeger, Chromium, espeak-ng) are skipped; .ci/run installs all.
test: $(VENV)/.dev
	$(BIN)/python -m pytest -ra $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

backends:
	tests/backends/build.sh $(CALLRECEIPT_TEST_BIN)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.base
