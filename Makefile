PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# PyPI's torch and DALI's default build use CUDA 13, which needs driver 580 and sm_75. Older machines get CUDA 12 builds.
CUDA ?= $(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null \
	| awk -F, 'NF == 2 && ($$1 + 0 < 7.5 || $$2 + 0 < 580) { old = 1 } END { print old ? 12 : 13 }')
DALI = $(if $(filter 12,$(CUDA)),dali-cuda12,dali)

.PHONY: demo test test-slow lint docs gpu-check

demo: .venv/.runtime
	$(BIN)/python -m engine.train

test: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-slow: .venv/.test
	$(BIN)/pytest -m slow

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs:
	$(PYTHON) docs/generate_api.py

# Each part runs even if an earlier one failed. An interrupted pytest still reports what it has done.
gpu-check: SHELL := bash
gpu-check: .venv/.test
	@set -o pipefail; within() { timeout --foreground --signal INT --kill-after 10 "$$@" || failed=1; }; { \
	within 50 $(BIN)/python -m kernels --device cuda; \
	within 130 $(BIN)/pytest -q -rfEs -n auto --maxprocesses 8 --dist worksteal -m 'gpu and not slow'; \
	within 385 $(BIN)/python -m bench.card --out gpu-report --models bottleneck cfft --timeout 370; \
	exit $$failed; } 2>&1 | tee gpu-report.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.torch: | $(BIN)/python
	$(if $(filter 12,$(CUDA)),$(BIN)/pip install 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126)
	touch $@

.venv/.runtime: pyproject.toml | .venv/.torch
	$(BIN)/pip install -e .
	touch $@

.venv/.test: pyproject.toml | .venv/.torch
	$(BIN)/pip install -e '.[test,$(DALI)]'
	touch $@
