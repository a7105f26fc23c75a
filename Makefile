PYTHON ?= python3
DATA ?= openai/gsm8k
BIN := .venv/bin
VLLM_PYTHON ?= $(BIN)/python
PARTS ?= server colocated pictures
# DeepSpeed needs its build tools on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install quickstart test test-quick test-gpus lint docs gpu-check vllm-check benchmark

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,deepspeed]'
	touch $@

quickstart: install
	$(BIN)/rlkit train quickstart

# Many tests wait for other processes, so it takes three workers to keep two cores busy.
test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal

test-quick: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m quick

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -c 'from rlkit.cli.keys_command import page; print(page(), end="")' > docs/keys.md

gpu-check: install
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu_check

vllm-check: install
	$(BIN)/python -m benchmarks.vllm_check --python '$(VLLM_PYTHON)' --parts $(PARTS)

test-gpus: .venv/.installed-dev
	$(BIN)/pytest -m gpu -rs

benchmark: install
	$(BIN)/python -m benchmarks.speed --data '$(DATA)'
	$(BIN)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.lag
	$(BIN)/python -m benchmarks.agents
