PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint bench hooks constraints

demo: .venv/installed
	$(BIN)/tfrobust demo

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

hooks: .venv/installed
	$(BIN)/pre-commit install

constraints: .venv/installed
	$(BIN)/python .ci/write_constraints.py

.venv/installed: setup.cfg constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt -e '.[dev]'
	touch $@
