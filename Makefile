PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The tests start hundreds of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-quick chaos hardware lint generate bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "gpufleet needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	@$(BIN)/gpufleet lab demo

# Three at a time fill two cores. A file's tests share their cluster.
test: CHOSEN := not thorough
test test-all: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m '$(CHOSEN)'

test-quick: install
	$(BIN)/pytest -m 'not slow and not cluster'

SEED ?= $(shell date +%s)
MINUTES ?= 15
chaos: install
	$(BIN)/pytest tests/chaos -k every_disturbance -s -x --chaos-seed=$(SEED) --chaos-seconds=$$(($(MINUTES) * 60))

# For a machine with an NVIDIA GPU. See docs/tasks/inspect-a-server.md.
RECORDING ?= recording.json
hardware: install
	$(BIN)/python -m tools.hardware $(RECORDING)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.generate --check

generate: install
	$(BIN)/python -m tools.generate

bench: install
	@$(BIN)/python -m benchmarks $(NAME)
