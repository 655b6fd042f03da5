PYTHON ?= python3
BIN := .venv/bin
# Of the benchmarks' state, in MB. The larger needs about 20 GB of memory.
SIZES ?= 400 4000
DEVICE ?= cuda

.PHONY: demo test test-versions test-gpu quick lint bench soak fuzz compiled clean

demo: .venv-demo/ready  ## Instrument a script, kill it, resume it and restore it
	.venv-demo/bin/python examples/demo.py

test: compiled  ## Every test
	$(BIN)/pytest -q -n 2 --dist worksteal --durations 15

test-versions: compiled  ## The adapters' tests on other releases, and with each private name moved. ONLY=torch-2.4
	$(BIN)/python tests/versions.py $(ONLY)

test-gpu:  ## Kill and resume on a GPU, with this machine's own Python and PyTorch. ONLY=attention
	$(PYTHON) tests/gpu.py --device $(DEVICE) $(ONLY)

quick: compiled  ## The tests that start no framework
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: .venv/ready  ## Style, types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: compiled  ## The tables of docs/performance.md
	$(BIN)/python -m benchmarks --size $(SIZES) --seconds 60
	$(BIN)/python benchmarks/source_speed.py

soak: compiled  ## 200 kills at random moments
	$(BIN)/python -m benchmarks.soak

fuzz: compiled  ## 200 generated training scripts, each killed and resumed
	PROGRAMS=200 $(BIN)/pytest -q -n 2 tests/engine/test_generated.py

# Tests start hundreds of processes, and each would compile the package where PYTHONDONTWRITEBYTECODE is set.
compiled: .venv/ready
	$(BIN)/python -m compileall -q rewriter

clean:
	rm -rf .venv .venv-demo .venv-versions build dist *.egg-info

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e . torch==2.13.0
	touch $@
