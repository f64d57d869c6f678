PYTHON ?= python3
PYTHONS ?= python3.11 python3.12 python3.13 python3.14
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.farcall-ready
SLOWER ?= 1
TORCH := --constraint constraints.txt
OLDEST_TORCH := 2.11.0
LAST_TORCH_WITH_RPC := 2.16.0
STANDIN_VENV ?= .venv-standin
ECOSYSTEM_VENV ?= .venv-ecosystem
COMPILED := backends/datapath/compiled
# The source of the modules that mypyc compiles.
CORE := $(shell sed -n 's/^    "\([a-z_.]*\)",$$/\1/p' package/_compiled/__init__.py | tr . / | sed 's/$$/.py/')
UNINSTALLED := build/uninstalled/farcall
WITHOUT_RPC := build/without-rpc
TYPED := build/typed/farcall
SANITIZED := build/sanitized/farcall
# Python itself frees little at exit.
IN_SANITIZED := ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=$(abspath $(dir $(SANITIZED)))
COMMA := ,
# The tests start hundreds of processes, and each would compile farcall anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-pure test-without-rpc test-sanitized fuzz-compiled test-carrier test-pythons lint docs bench ecosystem release
.PHONY: test-torches test-upstream upstream gpu gpu-tests gpu-example gpu-bench gpu-standin

$(READY): pyproject.toml setup.py constraints.txt $(wildcard $(COMPILED)/*.[ch]) $(CORE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/param_server/main.py
	$(BIN)/python examples/rl_agent/main.py

test: $(READY)
	$(BIN)/pytest -q --numprocesses auto

# The Python path is the reference for the compiled one. Only there can a tracer or a signal strike at each line.
test-pure: $(READY)
	FARCALL_PURE_PYTHON=1 $(BIN)/pytest -q --numprocesses auto tests/rpc/codec tests/backends/test_contract.py \
		tests/backends/test_encryption.py tests/backends/test_interrupts.py tests/rpc/runtime \
		tests/rpc/core/test_interruptions.py tests/rpc/core/test_calls.py tests/rpc/core/test_references.py

# A quick part of the suite, on a torch whose RPC is gone and with the store that such a torch has.
test-without-rpc: $(READY)
	rm -rf $(WITHOUT_RPC)
	$(BIN)/python tests/torch_without_rpc.py $(WITHOUT_RPC)
	USE_LIBUV=0 PYTHONPATH=$(abspath $(WITHOUT_RPC)) $(BIN)/pytest -q --numprocesses auto -k 'not direct and not carrier' \
		tests/rpc/core/test_calls.py tests/rpc/core/test_references.py tests/rpc/startup/test_elastic.py \
		tests/train/test_remote_module.py

# A copy of the package in $(1), laid out as it installs.
define lay_out
rm -rf $(1) && mkdir -p $(1)
cp -r package/. backends rref rpc train tools $(1)
rm -rf $(1)/$(COMPILED)/*.so $(1)/_compiled/build_*
endef

# Builds the extension of the copy $(1), for the Python $(2), with the command $(3).
compile = $(3) -shared -fPIC -std=gnu11 -I$$($(2) -c 'import sysconfig; print(sysconfig.get_path("include"))') \
	$(1)/$(COMPILED)/*.c -o $(1)/$(COMPILED)/_extension.so

# With the compiler $(1) and the sanitizers $(2).
define build_sanitized
$(call lay_out,$(SANITIZED))
$(call compile,$(SANITIZED),$(BIN)/python,$(1) -g -O1 -Wall -Werror -fsanitize=$(2) -fno-sanitize-recover=all)
endef

test-sanitized: $(READY)
	$(call build_sanitized,gcc,address$(COMMA)undefined)
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" $(IN_SANITIZED) \
		$(BIN)/pytest -q tests/rpc/codec tests/backends/test_mailboxes.py tests/backends/test_encryption.py \
		tests/rpc/core/test_fast_path.py -k 'not the_core_was_compiled'

# Only clang can tell the fuzzer what an input has covered.
fuzz-compiled: $(READY)
	$(BIN)/pip install --quiet atheris
	$(call build_sanitized,clang,address$(COMMA)undefined$(COMMA)fuzzer-no-link)
	LD_PRELOAD="$$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" $(IN_SANITIZED) \
		$(BIN)/python tests/fuzz_parsers.py compiled -max_total_time=60 -rss_limit_mb=2048 -malloc_limit_mb=128

# CI runs only a part of the suite this way.
test-carrier:
	FARCALL_CARRIER=tensorpipe $(MAKE) test

# Each Python gets an environment of its own, with its own torch, so this takes too long and too much room for CI.
test-pythons:
	for python in $(PYTHONS); do \
		version=$$($$python -c 'import sys; print(*sys.version_info[:2], sep=".")') && \
		$(MAKE) test PYTHON=$$python VENV=$(VENV)-$$version || exit; \
	done

# The newest is whatever pip finds now, which may be later than the one in constraints.txt.
test-torches:
	$(MAKE) test VENV=$(VENV)-$(OLDEST_TORCH) TORCH=torch==$(OLDEST_TORCH)
	rm -f $(VENV)-newest/.farcall-ready
	$(MAKE) test VENV=$(VENV)-newest TORCH='--upgrade torch'

# PyTorch's own tests of its RPC, which come in its wheel. CI leaves them out.
test-upstream:
	$(MAKE) upstream VENV=$(VENV)-$(LAST_TORCH_WITH_RPC) TORCH=torch==$(LAST_TORCH_WITH_RPC)

upstream: $(READY)
	$(BIN)/python tests/upstream/run.py --impl farcall --list tests/upstream/rpc.txt tests/upstream/train.txt

# mypy and import-linter need the folders laid out as they install.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(call lay_out,$(TYPED))
	MYPYPATH=$(dir $(TYPED)) $(BIN)/mypy --package farcall
	PYTHONPATH=$(dir $(TYPED)) $(BIN)/lint-imports --no-cache --no-logo

# The site goes to build/site. A broken link, or a name that the reference cannot find, fails the build.
docs: $(READY)
	$(call lay_out,build/documented/farcall)
	PATH=$(abspath $(BIN)):$$PATH mkdocs build

bench: $(READY)
	$(BIN)/python -m benchmarks

# An sdist, and from that a wheel for each Python, in `dist`. A wheel asks for the glibc of the host that builds it.
release: $(READY)
	$(BIN)/pip install --quiet auditwheel patchelf
	$(BIN)/python release.py $(PYTHONS)

# Other people's libraries, under torch's RPC and under `farcall run`. CI leaves it out.
ecosystem: $(ECOSYSTEM_VENV)/.farcall-ready
	rm -rf $(WITHOUT_RPC)
	$(ECOSYSTEM_VENV)/bin/python tests/torch_without_rpc.py $(WITHOUT_RPC)
	$(ECOSYSTEM_VENV)/bin/python -m benchmarks.ecosystem --without-rpc $(WITHOUT_RPC)

$(ECOSYSTEM_VENV)/.farcall-ready: pyproject.toml benchmarks/ecosystem/requirements.txt
	$(PYTHON) -m venv $(ECOSYSTEM_VENV)
	$(ECOSYSTEM_VENV)/bin/pip install --quiet --requirement benchmarks/ecosystem/requirements.txt --editable .
	touch $@

# For a machine with a GPU and no network. It installs nothing, and goes on without the extension if that does not build.
gpu:
	$(PYTHON) -c 'import torch, cloudpickle, cryptography, matplotlib, mypy_extensions, psutil, pytest_timeout, sklearn, tqdm; torch.cuda.init()'
	$(call lay_out,$(UNINSTALLED))
	-$(call compile,$(UNINSTALLED),$(PYTHON),$(CC) -O3)
	PYTHONPATH=$(abspath $(dir $(UNINSTALLED)))$${PYTHONPATH:+:$$PYTHONPATH} \
		$(MAKE) --keep-going --jobs 1 gpu-tests gpu-example gpu-bench

# The three limits add up to under nine and a half minutes.
python_within = timeout --verbose --kill-after 3 $$(($(1) * $(SLOWER))) $(PYTHON)

# By default, streams share eight hardware queues, and may wait for each other there.
gpu-tests:
	CUDA_DEVICE_MAX_CONNECTIONS=32 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(call python_within,340) \
		-m pytest -v -p pytest_timeout -p farcall.tools.pytest_plugin tests/gpu

gpu-example:
	$(call python_within,50) examples/param_server/main.py --device cuda --shards 2 --steps 200 --target 0.85

gpu-bench:
	$(call python_within,170) -m benchmarks --device cuda --impls torch,tensorpipe,trusting,direct \
		--rows noop,floats,dict,64mib,train --rounds 2 --timeout $$((25 * $(SLOWER)))

# Needs g++, the CUDA headers, Python 3.11 or 3.12 and 6 GB, so CI leaves it out. Its timings mean nothing.
gpu-standin: $(STANDIN_VENV)/.farcall-ready
	tests/cuda_standin/run $(MAKE) gpu PYTHON=$(STANDIN_VENV)/bin/python SLOWER=4

$(STANDIN_VENV)/.farcall-ready:
	$(PYTHON) -m venv $(STANDIN_VENV)
	$(STANDIN_VENV)/bin/pip install --quiet torch==$(OLDEST_TORCH) numpy cloudpickle cryptography matplotlib mypy-extensions psutil pytest-timeout scikit-learn tqdm
	touch $@
