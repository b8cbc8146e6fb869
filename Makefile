# Every target sets up what it needs in .venv. Only Python 3.11 or later must be there.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-quick test-install test-gpu lint bench

demo: .venv/base
	@$(BIN)/bsvd demo $(if $(DATA),"$$DATA")

test: .venv/dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

# Leaves out the files on clusters, GPUs, S3, the papers' methods, real data and the docs.
SLOW := engine/* *gpu* *cuda* *s3* *stores* *paper* test_accuracy* test_deploy* test_examples*
test-quick: .venv/dev
	$(BIN)/pytest --numprocesses 2 $(SLOW:%="--ignore-glob=tests/%") $(ARGS)

test-install: .venv/dev
	PATH="$(CURDIR)/$(BIN):$$PATH" tests/install.sh $(ARGS)

# Checks a real GPU against the CPU, times both, and prints tables for docs/results.md.
test-gpu: .venv/gpu
	$(BIN)/bsvd doctor
	BSVD_REQUIRE_GPU=1 $(BIN)/python -m pytest tests/*/test_gpu*.py $(ARGS)
	$(BIN)/python examples/benchmarks/gpu.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: .venv/peers
	$(BIN)/python examples/benchmarks/pages.py "$$DATA" $(ARGS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/dev: .venv/base
	$(PIP) --editable ".[dev]"
	@touch $@

.venv/gpu: .venv/dev
	$(PIP) --editable ".[gpu]"
	@touch $@

# LIBMF at its best, with vector instructions and threads. This needs an x86 C++ compiler.
.venv/peers: FLAGS := -O3 -march=native -DUSEAVX -DUSEOMP -fopenmp
.venv/peers: .venv/base
	$(PIP) --editable ".[bench]"
	CFLAGS="$(FLAGS)" CXXFLAGS="$(FLAGS)" LDFLAGS=-fopenmp \
		$(PIP) --no-cache-dir --no-deps --no-binary libmf libmf==0.9.2
	@touch $@
