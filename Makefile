ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: run test slow lint wheels lowest

# make run ARGS="-c tiny"
run: .venv/base
	$(BIN)/wm run $(ARGS)

test: MARKED := not slow
slow: MARKED := slow
# The tests start many processes, and each would compile the package where Python keeps no bytecode.
test slow: .venv/dev
	$(BIN)/python -m compileall -q worldmodels
	$(BIN)/pytest -n 2 -m "$(MARKED)" $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheels: .venv/dev
	$(BIN)/python .ci/wheels.py dev

lowest: .venv/dev
	$(BIN)/python .ci/lowest.py -n 2 $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/base: setup.cfg constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/dev: setup.cfg constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/base
