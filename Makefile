# Each target sets up what it needs in .venv. PYTHON chooses the interpreter (3.11 to 3.14).
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CORES := $(shell getconf _NPROCESSORS_ONLN)
# Each worker would rewrite every test file, unless pytest may keep what it made of them.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest
IN_PARALLEL := $(PYTEST) --maxprocesses=4 --dist=loadfile

.PHONY: bytecode demo bundle reference revisions site chaos lint
.PHONY: test test-slow test-acceptance test-ray test-long test-cluster test-images

demo: .venv/has-demo
	$(BIN)/ireefleet run jobs/examples/quickstart.toml

# One file that runs SOURCES on a GPU machine which has only Python and a driver.
SOURCES ?= jobs/examples/vulkan.toml
TARGETS ?= cuda:sm_80 vulkan:sm_80
bundle: .venv/has-demo
	@mkdir -p dist
	$(BIN)/ireefleet devices bundle dist/gpu.pyz $(SOURCES) $(TARGETS:%=--target %) --only-compiled

# The pages of the manual that are made from the code.
reference: .venv/has-dev
	$(BIN)/python tools/reference.py
	$(BIN)/python -m ireefleet_jobs.spec.json_schema > docs/job.schema.json

# Record the code behind each cached step. With SAME=1, you vouch that its answers are as they were.
revisions: .venv/has-dev
	$(BIN)/python tools/step_revisions.py $(if $(SAME),--same)

# The manual as a site with search, in dist/site.
site: .venv/has-dev
	$(BIN)/mkdocs build --site-dir dist/site

test: .venv/has-dev bytecode
	$(IN_PARALLEL) --numprocesses=$(CORES) tests/unit tests/integration -m "not slow"

# The integration tests that `make test` has no time for.
test-slow: .venv/has-dev bytecode
	$(IN_PARALLEL) --numprocesses=$(CORES) tests/unit tests/integration -m slow

# PyTorch is several GB unless pip finds a CPU build. Many of these tests wait for a process or a
# timeout, so one worker more than the cores keeps those busy.
test-acceptance: .venv/has-torch bytecode
	$(IN_PARALLEL) --numprocesses=$$(($(CORES) + 1)) tests/acceptance

# The tests that can tell one executor from another, on Ray.
test-ray: .venv/has-dev bytecode
	$(PYTEST) --ignore=tests/acceptance/frontends -m end_to_end --executor=ray

# The acceptance tests that CI has no time for.
test-long: .venv/has-torch bytecode
	$(IN_PARALLEL) --numprocesses=$(CORES) -m long

# Real Ray nodes, each in namespaces of its own.
test-cluster: .venv/has-dev .venv/aarch64
	unshare --map-root-user --net $(PYTEST) tests/acceptance/cluster -m cluster

# The Dockerfile's steps, with no container engine. Needs root and debootstrap.
test-images: .venv/has-dev
	$(PYTEST) tests/acceptance/project -m images

FAULTS ?= 100
chaos: .venv/has-dev bytecode
	PYTHONPATH=tests/helpers unshare --map-root-user --net $(BIN)/python benchmarks/chaos.py --faults $(FAULTS)

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start hundreds of processes, which must not each compile our sources.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q jobs/ireefleet_jobs workers orchestrator

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ireefleet needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[tf]'
	@touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[tf,onnx,tflite,jax,postgres,s3,dev]'
	@touch $@ .venv/has-demo

# For the boards of tests that have no network.
.venv/aarch64: constraints.txt | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --only-binary=:all: --platform=manylinux_2_28_aarch64 --target=$@ iree-base-runtime

.venv/has-torch: .venv/has-dev
	$(INSTALL) --editable '.[torch,hf]'
	@touch $@
