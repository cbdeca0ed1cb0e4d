PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find embedkit -name '*.pyx' -o -name '*.px[di]' -o -name '*.h')

.PHONY: demo test tox docs benchmark

demo: .venv/demo-tools
	$(BIN)/python examples/demo.py $(if $(RATINGS),"$(RATINGS)")

test: .venv/test-tools
	$(BIN)/pytest -m "not slow" -n auto --maxprocesses 4 --dist worksteal

# Every environment in tox.ini, or for example `make tox ENVS=lint,types`.
tox: .venv/tox
	$(BIN)/tox run $(if $(ENVS),-e $(ENVS))

# Builds the manual as a site, in site/.
docs: .venv/tox
	$(BIN)/tox run -e docs

# Rewrites the figures in docs/performance.md, or for example only `SUITES=grouped`.
benchmark: .venv/peers
	$(BIN)/python -m benchmarks $(SUITES)

.venv/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	touch $@

.venv/built: .venv/pip pyproject.toml setup.py $(KERNELS)
	$(BIN)/pip install -e .
	touch $@

.venv/demo-tools: .venv/built
	$(BIN)/pip install -q --group serve
	touch $@

.venv/test-tools: .venv/built
	$(BIN)/pip install -q --group test
	touch $@

.venv/tox: .venv/pip
	$(BIN)/pip install -q "tox>=4.26"
	touch $@

.venv/peers: .venv/built
	$(BIN)/pip install -q --group benchmarks
	$(BIN)/pip install -q --no-deps --group torchrec plugins/embedkit-dask
	touch $@
