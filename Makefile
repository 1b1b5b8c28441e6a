PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(BIN):$(PATH)
export PYO3_PYTHON := $(BIN)/python

.PHONY: develop test test-rust test-python lint

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

# Builds the extension, unoptimised, into the venv.
develop: $(VENV)/.ready
	$(BIN)/maturin develop --quiet

test: test-rust test-python

test-rust:
	cargo test

test-python: develop
	$(BIN)/pytest -q

lint: develop
	cargo fmt --check
	cargo clippy --all-targets --all-features -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest tidegate._native
