PYTHON ?= python3
BIN := .venv/bin
# The release that the tests are run against. Any will do: make demo TORCH=torch
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
FRAMEWORKS ?= transformers==5.27.1 lightning==2.6.6 accelerate==1.16.0 hydra-core==1.3.8 \
    rich==15.0.0 tqdm==4.70.2
# Each worker has its own hosts.
SPREAD := --dist worksteal -n

.PHONY: demo test test-slow test-frameworks test-nccl test-gpu test-gpu-stand-in wheels slow-busy slow-waiting lint programs screenshots recordings docs bench bench-diagnosis soak

demo: .venv/ready
	$(BIN)/ranktop demo

test: lint programs .venv/launchers .venv/amdsmi .venv/slurm/ready
	$(BIN)/pytest $(SPREAD) 3 -m "not slow and not nccl and not frameworks"

test-slow: programs .venv/launchers .venv/amdsmi .venv/slurm/ready
	$(MAKE) -j 2 slow-busy slow-waiting

slow-busy:
	$(BIN)/pytest $(SPREAD) 2 -m "slow and not waits and not nccl"

slow-waiting:
	$(BIN)/pytest -m "slow and waits and not nccl"

test-frameworks: programs .venv-frameworks/ready
	$(BIN)/pytest -m frameworks tests/frameworks

test-nccl: programs .venv/launchers .venv-cuda/ready
	$(BIN)/pytest $(SPREAD) 2 -m nccl

# On the machine with the GPU. PYTHON has torch, and `make wheels` has filled WHEELS.
WHEELS ?= .wheels
test-gpu:
	@sh tests/gpu/run.sh $(PYTHON) $(WHEELS) $(TESTS)

# Where a registry can be reached. These two describe the machine with the GPU.
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version $(GPU_PYTHON) \
	    $(foreach glibc,1 2014 _2_28,--platform manylinux$(glibc)_$(GPU_MACHINE)) \
	    pip setuptools '.[gpu-tests]'
	@du -sh $(WHEELS)

# The same two steps and the same tests, without a GPU.
CUDA_VENV ?= .venv-cuda
test-gpu-stand-in: programs .venv/ready .venv-cuda/ready
	$(MAKE) wheels WHEELS=build/wheels \
	    GPU_PYTHON=$$($(CUDA_VENV)/bin/python -c 'import platform; print(platform.python_version())')
	rm -rf build/stand-in
	env $$($(BIN)/python -m tests.gpu.machine $(CURDIR)/build/stand-in) \
	    sh tests/gpu/run.sh $(CUDA_VENV)/bin/python build/wheels $(TESTS)

lint: .venv/ready .mypy-path
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ranktop

screenshots: .venv/ready programs
	$(BIN)/python -m tests.screenshots

recordings: .venv/launchers programs
	$(BIN)/python -m tests.recordings

docs: .venv/ready
	$(BIN)/python -m tests.findings_page

# LOGS names a folder of labelled logs, which docs/explain.md describes.
bench-diagnosis: .venv/launchers programs
	$(BIN)/python -m tests.benchmarks.stalls
	$(BIN)/python -m tests.benchmarks.logs
	$(if $(LOGS),$(BIN)/python -m tests.benchmarks.logs $(LOGS))

# make bench BENCH=peers runs one.
BENCH ?= peers watching hook pth logs masking screen scale slurm_jobs slurm_steps
bench: .venv/ready programs
	for name in $(BENCH); do $(BIN)/python -m tests.benchmarks.$$name || exit; done

# make soak FAULTS=100 SEED=2 MIX=harsh
FAULTS ?= 1000
SEED ?= 1
MIX ?= even
soak: .venv/ready programs
	$(BIN)/python -m tests.benchmarks.soak $(FAULTS) $(SEED) $(MIX)

programs:
	@sh tests/cluster/install-programs.sh

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' numpy --editable '.[dev]'
	touch $@

.venv/launchers: .venv/ready
	$(BIN)/pip install --quiet --editable '.[launchers]'
	touch $@

# AMD's Python package, of each ROCm whose calls differ. tests/cluster/amd.py puts a library under it.
.venv/amdsmi: | .venv/ready
	for rocm in 6.0.2 6.2.4 6.4.4 7.0.2; do \
		$(BIN)/pip install --quiet --no-deps --upgrade --target $@.new/$$rocm amdsmi==$$rocm || exit; done
	mv $@.new $@

.venv/slurm/ready: | .venv/ready
	sh tests/cluster/fetch-slurm.sh .venv/slurm

# Apart from .venv, so that the other tests' jobs don't load these. It borrows torch from there,
# and hides DeepSpeed, which accelerate would spend seconds importing.
.venv-frameworks/ready: .venv/ready
	$(BIN)/python -m venv --without-pip .venv-frameworks
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	    > $$(echo .venv-frameworks/lib/*/site-packages)/borrowed.pth
	echo 'import sys; sys.modules["deepspeed"] = None' \
	    > $$(echo .venv-frameworks/lib/*/site-packages)/hidden.pth
	.venv-frameworks/bin/python -m pip install --quiet --no-compile '$(TORCH)' $(FRAMEWORKS)
	touch $@

# It takes 5.5 GB, and runs without a GPU on the stand-in in tests/cluster/cuda.
.venv-cuda/ready:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet '$(CUDA_TORCH)' numpy
	touch $@

# mypy can't follow the package-dir mapping, so it is shown the layout that a wheel has.
.mypy-path:
	mkdir -p $@/ranktop
	for folder in launchers probes tui; do ln -s ../../$$folder $@/ranktop/$$folder; done
