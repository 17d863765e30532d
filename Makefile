# Needs only make and Python 3.11 or later. Choose another interpreter with `make PYTHON=python3.13`.
PYTHON ?= python3
WORKERS ?= 4

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: help run demo test test-compat test-install test-system test-opensearch test-stores test-nfs test-chart test-kubernetes simulate chaos soak fuzz bench lint constraints

help:
	@echo 'make run           start a node; pass options with ARGS="..."'
	@echo 'make demo          watch a fleet recover from a crash'
	@echo 'make test          run the quick tests, on a directory and on LocalStack; ARGS="-m slow" runs the slow ones'
	@echo 'make test-compat   test against release 1, installed from the history; needs git and curl'
	@echo 'make test-install  install from a wheel and from a git URL, and run the demo; needs git'
	@echo 'make test-system   run the slow tests, and those with real Prometheus, Chromium and more; needs .ci/packages.txt'
	@echo 'make test-opensearch  test the elasticsearch destination on OpenSearch; needs micromamba'
	@echo 'make test-stores   run the store conformance suite on Garage and Azurite; needs micromamba and curl'
	@echo 'make test-nfs      test on kernel NFS 4.1 and 3 with two clients; needs root and .ci/packages.txt'
	@echo 'make test-chart    install the Helm chart on a real API server; needs root and micromamba'
	@echo 'make test-kubernetes  run the chart under a real kubelet; needs root and tests/kubernetes/packages.txt'
	@echo 'make simulate      run 2,000 seeds of the simulation; ARGS="--seeds 20000"'
	@echo 'make chaos         kill, pause and stop five real nodes under load for ten minutes'
	@echo 'make soak          run real nodes against flapping receivers for 30 minutes, and check that memory is level'
	@echo 'make fuzz          fuzz a parser with atheris for ten minutes; ARGS=segment'
	@echo 'make bench         run the benchmarks, or those named in ARGS; needs benchmarks/packages.txt'
	@echo 'make lint          check style, types and layering'
	@echo 'make constraints   pin new dependencies; ARGS=--upgrade moves every pin'

# exec, so that the signal which make passes on reaches the node and not a shell.
run: .venv/.installed
	@exec $(BIN)/sharedpq run $(ARGS)

demo: .venv/.installed
	@exec $(BIN)/sharedpq demo $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python localstack/run.py --install
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-compat: .venv/.installed-dev
	$(BIN)/python localstack/run.py --install
	$(BIN)/python -m tests.support.release1
	$(BIN)/pytest -n 3 -m compat tests/compat $(ARGS)

test-install: .venv/.installed-dev
	$(BIN)/python localstack/run.py --install
	$(BIN)/pytest -n 2 -m install tests/e2e/test_install.py tests/e2e/test_plugins.py $(ARGS)

test-system: .venv/.installed-dev
	$(BIN)/python localstack/run.py --install
	$(BIN)/pytest -n 4 --dist loadgroup -m 'system or slow' $(ARGS)

test-opensearch: .venv/.installed-dev
	tests/rigs/with-opensearch $(BIN)/pytest -m opensearch tests/opensearch $(ARGS)

# The clouds' clients are kept apart, so that no other suite finds them.
.venv/clouds: tests/store/requirements.txt | $(BIN)/pip
	rm -rf $@
	$(INSTALL) --no-deps --target $@ --requirement $<

test-stores: .venv/.installed-dev .venv/clouds
	PYTHONPATH=.venv/clouds tests/rigs/with-garage tests/rigs/with-azurite \
		$(BIN)/pytest -m 'garage or azurite or gcs' tests/store $(ARGS)

test-nfs: .venv/.installed-dev
	tests/rigs/with-nfs $(BIN)/pytest -p no:cacheprovider -m nfs tests/nfs $(ARGS)

test-chart: .venv/.installed-dev
	tests/rigs/with-kube-api $(BIN)/pytest -m chart tests/chart $(ARGS)

# The cluster's namespace has no network, so the guest's kernel and the image's parts are fetched first.
test-kubernetes: .venv/.installed-dev
	tests/rigs/with-nfs true
	$(BIN)/python -m tests.support.image
	tests/rigs/with-kube-api tests/rigs/with-kubelet $(BIN)/pytest -m kubernetes tests/kubernetes $(ARGS)

simulate: .venv/.installed-dev
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: .venv/.installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

soak: .venv/.installed-dev
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/.installed-dev
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzz $(or $(ARGS),segment)

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(COMPILE) $(ARGS) --extra dev pyproject.toml --output-file constraints.txt
	$(COMPILE) $(ARGS) localstack/requirements.in --output-file localstack/requirements.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sharedpq needs Python 3.11 or later; try make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing sharedpq into .venv' >&2
	@$(INSTALL) --editable . >&2
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing sharedpq and its development tools into .venv' >&2
	@$(INSTALL) --editable '.[dev]' >&2
	@touch $@ .venv/.installed
