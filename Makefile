# Each target sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)

.PHONY: demo test test-all lint setup

# One rank for each GPU, and at least two. The addresses are pinned to loopback, so the host's name need not resolve.
demo: $(INSTALLED)
	GLOO_SOCKET_IFNAME=$(LOOPBACK) OMP_NUM_THREADS=1 \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $$($(BIN)/python -c "import torch; print(max(2, torch.cuda.device_count()))") examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

test-all: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(INSTALLED)

# Torch goes first and pinned, or the other packages would pull in its newest release.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@
