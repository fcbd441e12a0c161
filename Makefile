MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# A host with an NVIDIA GPU gets `gpu` too. On a TPU host: make serve EXTRAS=serve,tpu
EXTRAS ?= serve$(shell nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU' && echo ,gpu)

# Without bytecode, importing vLLM takes more than twice as long. Tests write it for what they import.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/.venv/bin:$(PATH)

BUILD_INPUTS := pyproject.toml requirements.lock unused-packages.txt scripts/install.sh libs/kernels/build_hook.py \
	$(shell find libs/kernels -name '*.cc' -o -name '*.h')

# Runs a command in a network of its own. It needs unshare and iproute2, and no root.
ISOLATED = $$(.venv/bin/python -c 'from deploy.network import ISOLATED; print(*ISOLATED)')

# tests/conftest.py groups and orders the tests.
PYTEST_ON_TWO_CORES = .venv/bin/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder -rfEs

.PHONY: install serve test test-all test-hosts test-installs test-kubernetes test-emulated models lint protos lock release-interfaces

install: .venv/.installed-$(EXTRAS)

serve: install
	@exec .venv/bin/tercet serve $(MODEL) $(ARGS)

test: .venv/.developing
	$(PYTEST_ON_TWO_CORES) -m "not slow" $(ARGS)

# `source .ci/install-tools` provides the programs that it drives.
test-all: .venv/.compiling-for-tpu
	$(PYTEST_ON_TWO_CORES) $(ARGS)
	$(MAKE) test-hosts ARGS=

# Replicas that span Ray nodes.
test-hosts: .venv/.developing
	$(ISOLATED) .venv/bin/pytest tests/hosts/test_replicas.py $(ARGS)

# Installs the last commit outside the checkout, in each way that docs/installing.md gives.
test-installs: .venv/.developing
	.venv/bin/pytest tests/deploy/test_installs.py $(ARGS)

# It needs etcd, kube-apiserver, kubectl and kustomize. The model is fetched first, while the hub is in reach.
test-kubernetes: .venv/.developing
	model=$$(.venv/bin/python -c 'from tests.support.chat_model import chat_model; print(chat_model())') && \
		TERCET_TEST_MODEL=$$model $(ISOLATED) .venv/bin/pytest tests/deploy/test_cluster.py $(ARGS)

# On x86-64, it needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-emulated: .venv/.developing
	.venv/bin/pytest tests/emulated/test_*.py $(ARGS)

# Tries vLLM's architectures against transformers, and rewrites the table. ARGS="olmoe phi" tries only those.
models: .venv/.developing
	.venv/bin/python -m tests.survey $(ARGS)

lint: .venv/.developing
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/buf lint protos
	.venv/bin/buf breaking protos --against protos/released.binpb

# Records the protos, flags, routes, metrics and Python names that later changes must keep.
release-interfaces: .venv/.developing
	.venv/bin/buf build protos --exclude-source-info --output protos/released.binpb
	.venv/bin/python -m tests.compatibility.interfaces

protos: .venv/.developing
	protos/generate.sh clients/python
	clients/typescript/generate.sh clients/typescript
	clients/go/generate.sh clients/go

# Keeps the locked versions that still fit pyproject.toml. ARGS=--upgrade moves them all.
lock: .venv/.developing
	.venv/bin/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.12 \
		--no-header --no-annotate --quiet --output-file requirements.lock $(ARGS)

.venv/.installed-%: $(BUILD_INPUTS)
	@scripts/install.sh '.[$*]' --compile-bytecode
	@touch $@

.venv/.developing: $(BUILD_INPUTS)
	@scripts/install.sh '.[serve,ray]' --group dev
	@touch $@

# It is asked for again on each run until it has been had.
.venv/.compiling-for-tpu: .venv/.developing
	@scripts/install_tpu_compiler.sh $@
