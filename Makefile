PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

# make run ARGS="-c tiny"
run: .venv/base
	$(BIN)/wm run $(ARGS)

test: .venv/dev
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/dev: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/base
