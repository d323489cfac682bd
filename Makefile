PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ORACLES ?= $(VENV)/oracles
OLDEST ?= $(VENV)/oldest
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test oracles oldest accelerator-check

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/python examples/demo/run.py

test: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses=2 --dist=worksteal

oracles: $(ORACLES)/.installed
	PYTHONPATH=$(ORACLES)$${PYTHONPATH:+:$$PYTHONPATH} DS_ACCELERATOR=cpu TORCHDYNAMO_DISABLE=1 $(BIN)/pytest -q tests/oracles

# TESTS=FILES narrows it. The newer huggingface_hub declares a pytest plug-in that the oldest lacks.
oldest: $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST))$${PYTHONPATH:+:$$PYTHONPATH} \
		$(BIN)/pytest -q --numprocesses=2 --dist=worksteal -p no:huggingface_hub $(TESTS)

# Uses $(PYTHON) as it is: the vendor's torch must stay, so install with `pip install -e ".[dev]"` first.
accelerator-check:
	@$(PYTHON) -c 'import sys; from trimtab.device import find_devices as find; \
		sys.exit("No accelerator is visible. On a CPU, run: make test" if find("auto")[0] == "cpu" else 0)'
	$(PYTHON) -m trimtab doctor
	TRIMTAB_TEST_DEVICE=auto $(PYTHON) -m pytest -q --timeout=900 \
		tests/test_parity.py tests/test_precision.py tests/test_parallel.py tests/test_prefixes.py
	$(PYTHON) benchmarks/planner_accuracy.py
	$(PYTHON) benchmarks/speed.py --dtype auto

# torch comes first, so that nothing else chooses its version.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	touch $@

# Apart from the environment, and without their dependencies, most of which need CUDA.
$(ORACLES)/.installed: $(VENV)/.developing
	DS_BUILD_OPS=0 $(PIP) --no-deps --upgrade --target $(ORACLES) \
		deepspeed==0.20.3 megatron-core==0.16.1 einops hjson msgpack py-cpuinfo
	touch $@

# The lower bounds in pyproject.toml, apart from the environment.
$(OLDEST)/.installed: $(VENV)/.developing
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(OLDEST) $$($(BIN)/python .ci/oldest.py)
	touch $@
