# Every target makes the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist loadgroup $(ARGS)
# What needs no compiler, no interpreter, no model and no other process.
QUICK := tests/selection tests/conformance tests/serving tests/tools/test_profile.py tests/tools/test_released.py \
	-k 'not (flash- or flash] or efficient or hopper or flex or compile or long_list or wide_keys)'

.PHONY: demo quick test lint test-oldest docs benchmark

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python $(PYTEST)

quick: .venv/installed
	$(BIN)/python $(PYTEST) $(QUICK)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python $(PYTEST)

docs: .venv/installed
	$(BIN)/python -m docs.generate

benchmark: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable '.[test]' 'torch==2.11.*' 'triton==3.6.*' 'llvmlite==0.45.*'
	touch $@
