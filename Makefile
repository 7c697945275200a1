# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
LINKS := build/typecheck/klc

.PHONY: demo test lint fuzz bench clean

demo: $(VENV)/.has-base
	$(BIN)/klc run samples/softmax.kl softmax 'x=randn(3,5)'

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto $(PYTEST_FLAGS)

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
