# Each target finds a suitable Python and installs what it needs in $(VENV).
# PYTHON=path selects the interpreter for a new environment.

VENV ?= .venv
THREADS ?= 1

python := $(VENV)/bin/python
prepare_venv := PYTHON='$(PYTHON)' scripts/prepare-venv $(VENV)

# pip does not compile the packages, so each module has to be cached on its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test lint peers bench constraints

demo:
	@$(prepare_venv) demo
	$(python) -m examples.demo

dev:
	@$(prepare_venv) dev

test: dev
	$(python) -m pytest $(TESTS)

lint: dev
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	$(VENV)/bin/lint-imports

peers: dev
	@$(prepare_venv) peers

bench: peers
	$(python) -m benchmarks.models $(MODELS) --threads $(THREADS) $(BENCH_OPTIONS)

# Pins the latest release of every development dependency.
constraints:
	@$(prepare_venv) constraints
	$(python) scripts/pin_dependencies.py
