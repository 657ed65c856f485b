PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
LIGHT := .venv
FULL := .venv-all
NEWEST := .venv-314
LOWEST := .venv-lowest

# Without bytecode, every worker pool would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest test-lowest test-all test-heavy lint bench clean

demo: $(LIGHT)/.core
	$(LIGHT)/bin/python examples/demo.py

test: $(LIGHT)/.test
	$(LIGHT)/bin/python -m pytest -q -n 2

# The same tests on conda-forge's Python 3.14, which lacks calls such as os.memfd_create.
test-newest: $(NEWEST)/.test
	$(NEWEST)/bin/python -m pytest -q -n 2

# The same tests on Python 3.11, with each dependency at the floor that pyproject.toml states.
test-lowest: $(LOWEST)/.test
	$(LOWEST)/bin/python -m pytest -q -n 2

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
	rm -rf $(LIGHT) $(FULL) $(NEWEST) $(LOWEST) benchmarks/data

$(LIGHT)/bin/python $(FULL)/bin/python:
	$(PYTHON) -m venv $(firstword $(subst /, ,$@))

$(NEWEST)/bin/python:
	@command -v micromamba >/dev/null || { echo "Python 3.14 needs micromamba on PATH." >&2; exit 1; }
	micromamba create -q -y -p "$(CURDIR)/$(NEWEST)" --override-channels -c conda-forge python=3.14 pip

$(LOWEST)/bin/python:
	$(OLDEST_PYTHON) -m venv $(LOWEST)

$(LIGHT)/.core: pyproject.toml | $(LIGHT)/bin/python
	$(LIGHT)/bin/python -m pip install -q -e .
	@touch $@

$(LIGHT)/.test: pyproject.toml | $(LIGHT)/bin/python
	$(LIGHT)/bin/python -m pip install -q -e ".[test]"
	@touch $@ $(LIGHT)/.core

$(NEWEST)/.test: pyproject.toml | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install -q -e ".[test]"
	@touch $@

$(LOWEST)/.test: pyproject.toml .ci/lowest.py | $(LOWEST)/bin/python
	$(LOWEST)/bin/python .ci/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install -q -c $(LOWEST)/constraints.txt -e ".[test]"
	@touch $@

$(FULL)/.test-all $(FULL)/.bench: $(FULL)/.%: pyproject.toml | $(FULL)/bin/python
	$(FULL)/bin/python -m pip install -q -e ".[$*]"
	@touch $@
