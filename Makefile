MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ROWS ?= goodput engine router router_features transfer wide
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install -c constraints.txt

.PHONY: serve test lint test-slow test-clients test-vllm test-deploy test-gpu bench bench-gpu

serve: .venv/.product
	@exec $(BIN)/segue serve "$(MODEL)" $(ARGS)

test: lint
	$(BIN)/pytest -q -m "not (slow or clients or vllm or deploy)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/.dev
	$(BIN)/pytest -q -m "slow and not (clients or vllm or deploy)"

test-clients: .venv/.dev
	tests/clients/install
	tests/loadtest/install
	tests/engines/vllm/install cpu
	$(BIN)/pytest -q -m clients

test-vllm: .venv/.dev
	tests/engines/vllm/install
	$(BIN)/pytest -q -m "vllm and not clients"

test-deploy: .venv/.dev
	tests/deploy/install
	$(BIN)/pytest -q -m deploy

test-gpu: .venv/.dev
	$(BIN)/python -m benchmarks.gpu tests

bench: .venv/.dev
	tests/engines/vllm/install cpu routers
	for row in $(ROWS); do $(BIN)/python -m benchmarks.$$row || exit; done

bench-gpu: .venv/.dev
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Segue needs Python 3.11 or later: run make with PYTHON=python3.12, for example")'
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -q -e ".[dev]"
	@touch $@ .venv/.product
