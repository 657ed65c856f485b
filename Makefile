PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
LIGHT := .venv
FULL := .venv-all
NEWEST := .venv-314
FREE := .venv-314t
LOWEST := .venv-lowest
# transformers does not allow tokenizers 1.x yet, so the benchmarks keep that in a folder of its own.
NEW_TOKENIZERS := $(FULL)/tokenizers-1
# An editable install builds the core inside the checkout, so it is redone when these change.
PACKAGING := pyproject.toml $(wildcard native/*.[ch] native/jpeg/* native/*.py)
QUICK := -q -n 2 -m "not slow"
FUZZ_ROUNDS ?= 200000
FUZZ_JPEGS ?= 5000
# Without -no-pie, older sanitizers crash at random where the kernel spreads addresses widely.
SANITIZED := $(CC) -std=c11 -O2 -g -Wall -Wextra -Werror -no-pie -fsanitize=address,undefined \
	-fno-sanitize-recover=all $(CFLAGS)

# Without bytecode, every worker pool would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: environments demo test test-newest test-free-threaded test-lowest test-all test-slow test-heavy test-gpu fuzz lint bench clean

environments: $(LIGHT)/.test $(FREE)/.test $(LOWEST)/.tools

demo: $(LIGHT)/.core
	$(LIGHT)/bin/python examples/demo.py

test: $(LIGHT)/.test
	$(LIGHT)/bin/python -m pytest $(QUICK)

# The same tests on conda-forge's free-threaded Python 3.14, which lacks calls such as
# os.memfd_create. Those that need aioloader.vision are skipped.
FREE_TESTS ?= tests
test-free-threaded: $(FREE)/.test
	$(FREE)/bin/python -m pytest $(QUICK) $(FREE_TESTS)

# What that run cannot show, on the ordinary 3.14: images, and the core through the stable ABI.
# `make test-newest NEWEST_TESTS=tests` runs them all.
NEWEST_TESTS ?= tests/images tests/test_core.py tests/test_public_api.py
test-newest: $(NEWEST)/.test
	$(NEWEST)/bin/python -m pytest $(QUICK) $(NEWEST_TESTS)

# The same tests on Python 3.11, with each dependency at the floor that pyproject.toml states and
# no compiler. They run in an unpacked sdist, since the checkout holds the others' compiled core.
LOWEST_TESTS ?= tests
test-lowest: $(LOWEST)/.tools
	rm -rf $(LOWEST)/dist $(LOWEST)/source
	$(LOWEST)/bin/python -m hatchling build -t sdist -d $(LOWEST)/dist
	mkdir $(LOWEST)/source
	tar -xzf $(LOWEST)/dist/*.tar.gz --strip-components=1 -C $(LOWEST)/source
	$(LOWEST)/bin/python .ci/lowest.py > $(LOWEST)/constraints.txt
	cd $(LOWEST)/source && CC=no-such-compiler \
		../bin/python -m pip install -q -c ../constraints.txt -e ".[test]"
	cd $(LOWEST)/source && EXPECTED_CORE=numpy \
		"$(CURDIR)/$(LOWEST)/bin/python" -m pytest $(QUICK) $(LOWEST_TESTS)

# Adds the slow tests, and those that need torch, MindSpore, an S3 server or a cluster.
test-all: test test-slow test-heavy

test-slow: $(LIGHT)/.test
	$(LIGHT)/bin/python -m pytest -q -n 2 -m slow

test-heavy: $(FULL)/.test-all
	$(FULL)/bin/python -m pytest -q -n 2 --dist loadfile --heavy tests/heavy

# Uses $(PYTHON) as it is, which needs only this package and its own build of torch.
test-gpu:
	$(PYTHON) -m unittest -v tests.gpu.test_gpu
	$(PYTHON) -m benchmarks.gpu_step

# Runs the core's loops on random input under AddressSanitizer and UndefinedBehaviorSanitizer.
fuzz:
	@mkdir -p build
	$(SANITIZED) $(filter-out %/module.c,$(wildcard native/*.c)) -o build/fuzz
	build/fuzz $(FUZZ_ROUNDS)
	$(SANITIZED) native/jpeg/fuzz.c native/jpeg/part.c -ljpeg -o build/fuzz-jpeg
	build/fuzz-jpeg $(FUZZ_JPEGS)

lint: $(FULL)/.test-all
	$(FULL)/bin/ruff check .
	$(FULL)/bin/ruff format --check .
	$(FULL)/bin/mypy
	$(FULL)/bin/lint-imports

bench: $(FULL)/.bench
	$(FULL)/bin/python -m pip install -q --no-deps litdata
	$(FULL)/bin/python -m pip install -q --no-deps --upgrade --target $(NEW_TOKENIZERS) "tokenizers>=1"
	PYTHONPATH=$(NEW_TOKENIZERS) $(FULL)/bin/python -m benchmarks.text
	$(FULL)/bin/python -m benchmarks.text
	$(FULL)/bin/python -m benchmarks
	$(FULL)/bin/python -m benchmarks.wide
	PYTHONPATH=$(NEW_TOKENIZERS) $(FULL)/bin/python -m benchmarks.bulk

clean:
	rm -rf $(LIGHT) $(FULL) $(NEWEST) $(FREE) $(LOWEST) benchmarks/data build aioloader/_base/*.so

$(LIGHT)/bin/python $(FULL)/bin/python:
	$(PYTHON) -m venv $(firstword $(subst /, ,$@))

$(NEWEST)/bin/python: INTERPRETER := python=3.14
$(FREE)/bin/python: INTERPRETER := python-freethreading=3.14
$(NEWEST)/bin/python $(FREE)/bin/python:
	@command -v micromamba >/dev/null || { echo "Python 3.14 needs micromamba on PATH." >&2; exit 1; }
	micromamba create -q -y -p "$(CURDIR)/$(@:/bin/python=)" --override-channels -c conda-forge \
		$(INTERPRETER) pip

$(LOWEST)/bin/python:
	$(OLDEST_PYTHON) -m venv $(LOWEST)

$(LIGHT)/.core: $(PACKAGING) | $(LIGHT)/bin/python
	$(LIGHT)/bin/python -m pip install -q -e .
	@touch $@

$(LIGHT)/.test: $(PACKAGING) | $(LIGHT)/bin/python
	$(LIGHT)/bin/python -m pip install -q -e ".[test]"
	@touch $@ $(LIGHT)/.core

$(NEWEST)/.test: $(PACKAGING) | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install -q -e ".[test]"
	@touch $@

$(FREE)/.test: $(PACKAGING) | $(FREE)/bin/python
	$(FREE)/bin/python -m pip install -q -e ".[test-free-threaded]"
	@touch $@

$(LOWEST)/.tools: | $(LOWEST)/bin/python
	$(LOWEST)/bin/python -m pip install -q hatchling
	@touch $@

$(FULL)/.test-all $(FULL)/.bench: $(FULL)/.%: $(PACKAGING) | $(FULL)/bin/python
	$(FULL)/bin/python -m pip install -q -e ".[$*]"
	@touch $@
