# Each target makes the virtual environment if there is none, and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# "cu12" or "cu13", whichever fits the driver; nothing without a GPU.
CUDA = $(shell $(PYTHON) -c "import nbtune; print(nbtune.cuda_extra() or '')")

.PHONY: demo test sweep bytecode lint gpu-check clean

demo: $(VENV)/has-nbtune
	@$(BIN)/python -m benchmarks.demo

test: bytecode
	$(BIN)/python -m pytest -q -n $(JOBS)

sweep: bytecode
	$(BIN)/python -m pytest -q -n $(JOBS) -m sweep

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the source.
bytecode: $(VENV)/has-test
	@$(BIN)/python -m compileall -q nbtune kernels benchmarks tests

lint: $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On a machine with a GPU: results, benchmarks, tests and compute-sanitizer, into gpu-report.txt.
# MINUTES=9 limits its time.
gpu-check: $(VENV)/has-test $(VENV)/has-bench
	$(BIN)/python -m benchmarks.gpu_check $(addprefix --minutes ,$(MINUTES))

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else 'nbtune needs Python 3.11 to 3.13: make PYTHON=python3.12')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-nbtune: setup.cfg | $(BIN)/python
	$(INSTALL) -e ".$(addprefix [,$(addsuffix ],$(CUDA)))"
	@touch $@

# Without a GPU the tests still compile every CUDA kernel, and run it on the stand-in.
$(VENV)/has-test: setup.cfg | $(BIN)/python
	$(INSTALL) -e ".[test,$(or $(CUDA),cu13)]"
	@touch $@

$(VENV)/has-bench: setup.cfg | $(BIN)/python
	$(INSTALL) -e ".[bench]"
	@touch $@
