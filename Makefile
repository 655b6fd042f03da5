PYTHON ?= python3
BIN := .venv/bin
# Of the benchmarks' state, in MB. The larger needs about 20 GB of memory.
SIZES ?= 400 4000
DEVICE ?= cuda
PYTHONS ?= 3.10 3.11 3.12 3.13 3.14

.PHONY: demo test test-libraries test-wide test-versions test-pythons test-gpu quick lint bench soak fuzz compiled clean

demo: .venv-demo/ready  ## Instrument a script, kill it, resume it and restore it
	.venv-demo/bin/python examples/demo.py

test: compiled  ## Every test that CI runs
	$(BIN)/pytest -q -n 2 --dist worksteal --durations 15

test-libraries: .venv-libraries/ready  ## Kill and resume the optional libraries, in an environment of their own
	.venv-libraries/bin/python -m compileall -q rewriter
	.venv-libraries/bin/pytest -q -n 2 --dist worksteal tests/libraries

test-wide: compiled  ## Many more changes of the number of ranks, and two hosts under torchrun
	$(BIN)/pytest -q tests/wide

test-versions: compiled  ## The adapters' tests on other releases, and with each private name moved. ONLY=torch-2.4
	$(BIN)/python tests/versions.py $(ONLY)

test-pythons:  ## The tests that start no framework, on each Python that is on PATH. PYTHONS="3.10 3.14"
	@ran=; failed=; for version in $(PYTHONS); do \
		if ! python$$version -c "" 2>/dev/null; then echo "python$$version is not on PATH"; continue; fi; \
		ran="$$ran $$version"; bin=.venv-pythons/$$version/bin; \
		$(MAKE) -s .venv-pythons/$$version/ready && $$bin/python -m compileall -q rewriter \
			&& $$bin/pytest -q -n 2 -m "not slow" $(ONLY) || failed="$$failed $$version"; \
	done; echo "ran on:$${ran:- none}; failed on:$${failed:- none}"; test -n "$$ran" -a -z "$$failed"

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
	rm -rf .venv .venv-demo .venv-libraries .venv-versions .venv-pythons build dist *.egg-info

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv-pythons/%/ready: pyproject.toml
	python$* -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[cloud]" flask-cors h5py hypothesis "moto[s3]" opencv-python-headless pillow \
		pre-commit pytest pytest-xdist ruff safetensors "setuptools>=70.1" tensorboard tqdm
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e . torch==2.13.0
	touch $@

.venv-libraries/ready: pyproject.toml
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install -q -e ".[dev,libraries]"
	touch $@
