# Every target sets up what it needs in .venv. A stamp file there records each install.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: help demo test test-devices test-install test-full conformance lint benchmark gpu-check
.NOTPARALLEL:

help:
	@echo "make demo         tune a built-in ResNet-18 and compare it with ONNX Runtime"
	@echo "make test         the quick tests"
	@echo "make test-devices the agent, and the ways to reach a device: adb, ssh, qemu and a farm"
	@echo "make test-install install the wheel in a new environment, and tune a model there"
	@echo "make test-full    all tests, whole models included"
	@echo "make conformance  ONNX's own test suite, which also writes docs/operators.md"
	@echo "make lint         ruff, mypy and the import layers"
	@echo "make benchmark    Luthier against its peers; flags go in ARGS, as in ARGS='--models resnet18'"
	@echo "make gpu-check    test and time a GPU; flags go in ARGS, as in ARGS='--device adb'"

demo: $(VENV)/test.stamp
	$(BIN)/luthier demo

test: $(VENV)/test.stamp
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" --ignore tests/devices $(ARGS)

test-devices: $(VENV)/test.stamp
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" tests/devices $(ARGS)

test-install: $(VENV)/test.stamp
	$(BIN)/pytest tests/install/test_installing.py -k wheel $(ARGS)

# The whole-model tests export the benchmark's models.
test-full: $(VENV)/test.stamp $(VENV)/benchmark.stamp $(VENV)/examples.stamp
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

conformance: $(VENV)/test.stamp
	$(BIN)/python -m tests.conformance

lint: $(VENV)/lint.stamp $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

benchmark: $(VENV)/benchmark.stamp $(VENV)/openvino.stamp
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: $(VENV)/test.stamp
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Luthier needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Without its dependencies, because one of them reports usage on import.
$(VENV)/openvino.stamp: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

$(VENV)/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
