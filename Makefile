PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=

# CUDA 13 needs driver 580 and Turing. Without nvidia-smi the run is simulated and needs neither.
CUDA := $(shell timeout 20 nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
	2>/dev/null | awk -F, '/^[0-9]/ { seen = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } \
	END { if (seen) print old ? "cu12" : "cu13" }')
# Even on two cores, since many tests wait for a timeout. Without stealing, one process is left
# with most of the slow tests.
PARALLEL := -n 4 --dist worksteal
SOURCES := pyproject.toml setup.py $(wildcard stressd/gpu/*.[ch])

.PHONY: run test test-long test-alone test-systemd test-package test-kubernetes test-slurm lint docs bench detection wheel clean

# As stressd does for itself. OpenBLAS's idle threads spin, on cores that other tests need.
test test-long test-alone test-package: export OPENBLAS_NUM_THREADS := 1

run: $(VENV)/.run-$(CUDA)
	$(BIN)/stressd --duration 30s --backend auto $(ARGS)

test: $(VENV)/.dev-$(CUDA)
	$(BIN)/pytest $(if $(CUDA),,$(PARALLEL)) -m "not long and not alone" $(ARGS)

test-long: $(VENV)/.dev-$(CUDA)
	$(BIN)/pytest $(PARALLEL) -m long $(ARGS)

test-alone: $(VENV)/.dev-$(CUDA)
	$(BIN)/pytest -m alone $(ARGS)

# The units under a real systemd, in an emulated guest. Needs root, on x86-64 Debian with
# qemu-system-x86, mmdebstrap and e2fsprogs.
test-systemd: $(VENV)/.dev-$(CUDA)
	$(BIN)/pytest --exitfirst --verbose tests/systemd/in_guest.py $(ARGS)

# Every way to install, on the oldest and the newest Python. Downloads about 1.4 GB.
test-package: $(VENV)/.dev-$(CUDA)
	$(BIN)/pytest -n 2 --dist worksteal --verbose tests/package/installs.py $(ARGS)

# The chart on a real control plane, which starts only in a network of its own.
test-kubernetes: ISOLATE := unshare --net --map-root-user
test-kubernetes: $(VENV)/.dev-$(CUDA)
	$$($(ISOLATE) true && echo $(ISOLATE)) $(BIN)/pytest --verbose tests/kubernetes/on_cluster.py $(ARGS)

# The batch script on a real four-node Slurm, cut off from the network. Needs root, slurmctld,
# slurmd, slurm-client, munge and iproute2.
test-slurm: $(VENV)/.dev-$(CUDA)
	$(BIN)/pytest --exitfirst --verbose tests/slurm/on_cluster.py $(ARGS)

lint: $(VENV)/.dev-$(CUDA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual's reference tables and config/stressd.toml, from the code.
docs: $(VENV)/.run-$(CUDA)
	$(BIN)/python -m tools.docs

bench: $(VENV)/.run-$(CUDA)
	$(BIN)/python -m benchmarks $(ARGS)

detection: $(VENV)/.run-$(CUDA)
	$(BIN)/python -m benchmarks.detection $(ARGS)

# One wheel in dist/ for every supported Python, so that a rig needs no compiler. The extension
# asks for glibc 2.17 at most, but the board's memfd_create came with 2.27. Before 2.34, threads
# were in libpthread. LDSHARED keeps this machine's library paths out of the wheel.
MANYLINUX ?= manylinux_2_27_$(shell uname -m)
wheel: $(VENV)/.wheel
	rm -rf build/wheel
	LDSHARED='$(CC) -shared -Wl,--no-as-needed -l:libpthread.so.0' \
		$(BIN)/python -m build --outdir build/wheel
	$(BIN)/auditwheel repair --plat $(MANYLINUX) --only-plat --patcher none --wheel-dir dist build/wheel/*.whl

clean:
	rm -rf $(VENV) build dist *.egg-info stressd/gpu/*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "stressd needs Python 3.11 or later: make PYTHON=python3.11 ..." >&2; exit 2; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 2; }

$(VENV)/.run-$(CUDA): $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	@touch $@

$(VENV)/.wheel: | $(BIN)/python
	$(BIN)/pip install --quiet build 'auditwheel>=6.8'
	@touch $@

# The tests compile every kernel, so they need NVRTC even without a GPU.
$(VENV)/.dev-$(CUDA): $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev,$(or $(CUDA),cu13)]'
	@touch $@
