# `make demo` and `make test` set up everything that they need, in .venv and build/.

PYTHON ?= python3
TORCH ?= torch==2.11.0
# Passed to CMake, as in `make build CMAKE_ARGS=-DANYNPU_CUDA=OFF`.
CMAKE_ARGS ?=
PYTEST_ARGS ?=
FUZZ_SECONDS ?= 600
# Without a GPU, `make build` spares you the time that Hopper's code takes. Wheels always have it.
HOPPER ?= $(if $(wildcard /dev/nvidiactl)$(shell command -v nvidia-smi),ON,OFF)

# OFFLINE=1 uses $(PYTHON) and its packages as they are, and installs into build/site.
ifdef OFFLINE
  python := $(PYTHON)
  install_to := --target build/site --upgrade
  export PYTHONPATH := $(CURDIR)/build/site$(PYTHONPATH:%=:%)
  export PATH := $(CURDIR)/build/site/bin:$(PATH)
else
  python := .venv/bin/python
  environment := .venv/requirements-dev.txt
  cuda_headers := $(if $(shell command -v nvcc),.venv/requirements-cuda.txt)
  export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

ifneq ($(shell command -v ccache),)
  export CMAKE_CXX_COMPILER_LAUNCHER := ccache
  export CMAKE_CUDA_COMPILER_LAUNCHER := ccache
endif

.PHONY: demo test test-python test-cpp test-install test-clients tsan asan fuzz bench build wheel \
    lint format docs clean test-libraries test-training test-vllm-stable test-vllm-newest

demo: build
	$(python) examples/train_moe.py

test: test-cpp test-install test-python

test-python: build
	$(python) -m pytest -n auto --maxprocesses 8 $(PYTEST_ARGS)

# Unchanged third-party libraries on npu.
test-clients: test-libraries $(if $(OFFLINE),,test-training test-vllm-stable test-vllm-newest)

test-libraries: build $(if $(OFFLINE),,.venv/requirements-clients.txt .venv/llamafactory)
	$(python) -m pytest tests/clients $(PYTEST_ARGS)

# These clients each get an environment of their own, with anynpu installed as a user would.
new_environment = $(PYTHON) -m venv build/$@ && . build/$@/bin/activate && \
    pip install --quiet -r tools/clients/tests.txt

test-training:
	$(new_environment) && pip install --quiet "$(TORCH)" -r tools/clients/training.txt && \
	    pip install --quiet . && python -m pytest tests/clients/training $(PYTEST_ARGS)

# The newest release's graphs need a newer torch than the one that it is installed with.
test-vllm-newest: only := -k "qwen3 and eager"
test-vllm-stable test-vllm-newest: test-vllm-%:
	$(new_environment) && PIP_QUIET=1 tools/clients/install-vllm.sh $* && \
	    python -m pytest tests/clients/serving $(only) $(PYTEST_ARGS)

bench: build
	$(python) benchmarks/moe.py
	$(python) benchmarks/moe_layer.py
	$(python) benchmarks/attention.py
	$(python) benchmarks/serving.py
	$(python) benchmarks/casts.py
	$(python) benchmarks/quantizers.py
	$(python) benchmarks/check.py
	$(python) benchmarks/compile.py
	$(python) benchmarks/collectives.py
	$(python) benchmarks/copies.py
	$(python) benchmarks/overhead.py
	$(python) benchmarks/triton_kernels.py
	$(python) benchmarks/graphs.py
	$(python) benchmarks/fused.py
	$(python) benchmarks/silent_check.py
	$(python) benchmarks/qwen3_moe.py
	$(python) benchmarks/qwen3_moe.py --compile

build: $(environment) $(cuda_headers)
	CMAKE_ARGS="-DANYNPU_WERROR=ON -DANYNPU_HOPPER=$(HOPPER) $(CMAKE_ARGS)" \
	    $(python) -m pip install --quiet --no-build-isolation --no-deps --no-index \
	    --force-reinstall $(install_to) -Cbuild-dir=build/wheel .

# For every machine with this Python and torch: see docs/install.md.
wheel: $(environment) $(cuda_headers)
	CMAKE_ARGS="-DANYNPU_HOPPER=ON $(CMAKE_ARGS)" $(python) -m pip wheel --quiet \
	    --no-build-isolation --no-deps --no-index --wheel-dir dist -Cbuild-dir=build/wheel .

# The C++ tests: as they are, and under each sanitizer.
tsan: sanitizers := thread
asan: sanitizers := address,undefined
test-cpp tsan asan: $(environment)
	cmake -S . -B build/$@ -G Ninja -DANYNPU_TESTS=ON -DANYNPU_CUDA=OFF -DANYNPU_WERROR=ON \
	    -DANYNPU_SANITIZE=$(sanitizers) -DANYNPU_RUNTIME_ONLY=$(if $(sanitizers),ON,OFF) \
	    --log-level=WARNING
	cmake --build build/$@ --target cpp_tests
	ANYNPU_ENGINE=host build/$@/tests/cpp/cpp_tests

# The tree that `cmake --install` makes. pytest covers the one in the wheel.
test-install: test-cpp
	cmake --build build/test-cpp
	cmake --install build/test-cpp --prefix build/prefix > /dev/null
	cmake -S examples/permute_with_ep_grad -B build/example -G Ninja \
	    -DCMAKE_PREFIX_PATH="$(CURDIR)/build/prefix" --log-level=WARNING
	cmake --build build/example
	build/example/permute_with_ep_grad | grep "tokens_grad: 10 20 1001 2002 100 200"

# Needs clang and its libFuzzer. The corpus and any finding stay in build/fuzz.
fuzz: $(environment)
	CC=clang CXX=clang++ cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
	    -DANYNPU_SANITIZE=address,undefined,fuzzer-no-link --log-level=WARNING
	cmake --build build/fuzz --target fuzz_c_api
	cd build/fuzz && mkdir -p corpus && ANYNPU_RULES=off tests/fuzz/fuzz_c_api corpus \
	    -max_total_time=$(FUZZ_SECONDS) -timeout=20 -max_len=256 -len_control=0 -print_funcs=0

lint: build .venv/requirements-lint.txt
	$(python) tools/lint.py

format: .venv/requirements-lint.txt
	$(python) tools/lint.py --fix

docs: build
	$(python) tools/chip_rules_page.py > docs/chip-rules.md
	$(python) tools/operator_limits_page.py > docs/operator-limits.md
	$(python) tools/operators_page.py > docs/operators.md
	$(python) tools/compatibility_page.py > docs/compatibility.md

clean:
	rm -rf build dist

.venv/requirements-dev.txt: requirements-dev.txt
	test -e $(python) || $(PYTHON) -m venv .venv
	$(python) -m pip install --quiet "$(TORCH)" -r $<
	cp $< $@

.venv/requirements-cuda.txt: requirements-cuda.txt | $(environment)
	$(python) -m pip install --quiet --no-deps -r $<
	cp $< $@

.venv/requirements-%.txt: requirements-%.txt | $(environment)
	$(python) -m pip install --quiet -r $<
	cp $< $@

# Its kernels need none of its many requirements, which would hold the other libraries back.
.venv/llamafactory: | $(environment)
	$(python) -m pip install --quiet --no-deps llamafactory==0.9.5
	touch $@
