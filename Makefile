PYTHON ?= python3
LIGHT := .venv
FULL := .venv-all

# Without bytecode, every worker pool would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-heavy lint bench clean

demo: $(LIGHT)/.core
	$(LIGHT)/bin/python examples/demo.py

test: $(LIGHT)/.test
	$(LIGHT)/bin/python -m pytest -q -n 2

# Adds the tests that need torch, MindSpore, an S3 server or a cluster.
test-all: test test-heavy

test-heavy: $(FULL)/.test-all
	$(FULL)/bin/python -m pytest -q -n 2 --dist loadfile --heavy tests/heavy

lint: $(FULL)/.test-all
	$(FULL)/bin/ruff check .
	$(FULL)/bin/ruff format --check .
	$(FULL)/bin/mypy
	$(FULL)/bin/lint-imports

bench: $(FULL)/.bench
	$(FULL)/bin/python -m benchmarks

clean:
	rm -rf $(LIGHT) $(FULL) benchmarks/data

$(LIGHT)/bin/python $(FULL)/bin/python:
	$(PYTHON) -m venv $(firstword $(subst /, ,$@))

$(LIGHT)/.core: pyproject.toml | $(LIGHT)/bin/python
	$(LIGHT)/bin/python -m pip install -q -e .
	@touch $@

$(LIGHT)/.test: pyproject.toml | $(LIGHT)/bin/python
	$(LIGHT)/bin/python -m pip install -q -e ".[test]"
	@touch $@ $(LIGHT)/.core

$(FULL)/.test-all $(FULL)/.bench: $(FULL)/.%: pyproject.toml | $(FULL)/bin/python
	$(FULL)/bin/python -m pip install -q -e ".[$*]"
	@touch $@
