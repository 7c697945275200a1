# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
LINKS := build/typecheck/klc
LOWEST := $(abspath $(VENV))/lowest

# The tests that lean hardest on the dependencies.
LOWEST_TESTS := tests/release tests/syntax/test_parser.py tests/native/test_drivers.py \
	tests/editors/test_language_server.py \
	$(addprefix tests/cli/test_,commands.py input_files.py run.py values.py)

.PHONY: demo test test-lowest lint fuzz bench clean

# The first call is small enough to read. The second is large enough for SIMD rows on every core.
demo: $(VENV)/.has-base
	$(BIN)/klc run samples/softmax.kl softmax 'x=randn(3,5)'
	$(BIN)/klc bench samples/softmax.kl softmax 'x=randn(4096,4096)' --seconds 0.3

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --dist worksteal $(PYTEST_FLAGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -n auto $(LOWEST_TESTS) $(PYTEST_FLAGS)

# mypy needs the folders laid out as they are installed.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/klc fmt --check stdlib/*.kl samples/*.kl
	rm -rf $(LINKS) && mkdir -p $(LINKS)
	ln -s $(abspath $(wildcard api/*.py) cli compiler grammar lang runtime stdlib) $(LINKS)
	cd $(dir $(LINKS)) && $(BIN)/mypy --strict --config-file $(CURDIR)/pyproject.toml -p klc

fuzz: $(VENV)/.has-test
	PYTHONPATH=tests $(BIN)/python -m fuzz $(FUZZ_FLAGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

clean:
	rm -rf $(VENV) build

$(VENV)/.has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e .
	touch $@

# `make .venv/.has-NAME` installs the extra NAME.
$(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/pip install -q --no-compile -e '.[$*]'
	touch $@

$(LOWEST)/.installed: pyproject.toml scripts/lowest_versions.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python scripts/lowest_versions.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/pip install -q --no-compile -r $(LOWEST)/requirements.txt pytest pytest-xdist
	$(LOWEST)/bin/pip install -q --no-compile --no-build-isolation --no-deps -e .
	touch $@
