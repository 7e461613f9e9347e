# Each target installs what it needs into .venv. See docs/contributing.md.
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Question: Why is the sky blue? Answer:
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BAZEL ?= bazel
BIOME ?= npx --yes @biomejs/biome@2.6.12
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
  $$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

# Through the environment and unexpanded, so that quotes and dollars in it reach the model.
unexport PROMPT
export JMO_PROMPT := $(value PROMPT)
export JOBS

bin := $(VENV)/bin
native_tests := $(MAKE) --no-print-directory -j$(JOBS) -C ffi/tests
module_sources := $(filter-out ffi/tests/% ffi/kernel_tests/%,$(wildcard ffi/*.txt ffi/*.cmake ffi/*/*))
cxx_files := $(wildcard $(addprefix ffi/*/*.,h cc cu cuh) jax_moe_offload/bench/*/*.cc)

# Drivers before 580 run no code of CUDA 13.
driver := $(firstword $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -oE '^[0-9]+'))
ifneq ($(driver),)
gpu_extra := $(shell test $(driver) -lt 580 && echo cuda12 || echo cuda)
endif

# A wheel is for any machine, so it takes CUDA 12, whose code runs on both kinds of driver. Blackwell needs 12.8.
for_wheel := $(filter wheel,$(MAKECMDGOALS))
cuda12 := $(for_wheel)$(filter cuda12,$(gpu_extra))
export JMO_CUDA ?= $(if $(driver)$(for_wheel),ON,OFF)

ifeq ($(JMO_CUDA),ON)
releases := $(if $(for_wheel),12\.[89],$(if $(cuda12),12,1[2-9]|[2-9][0-9]))
system_nvcc := $(shell for nvcc in "$$CUDACXX" nvcc /usr/local/cuda/bin/nvcc /usr/local/cuda-12*/bin/nvcc; do \
  "$$nvcc" --version 2>/dev/null | grep -qE 'release ($(releases))' && command -v "$$nvcc" && break; done)
ifneq ($(system_nvcc),)
export CUDACXX := $(system_nvcc)
else ifneq ($(cuda12),)
# pip has no nvcc of CUDA 12.
fetched_nvcc := $(abspath $(VENV))/cuda12/bin/nvcc
export CUDACXX := $(fetched_nvcc)
else
# pip builds in an environment of its own, so nvcc has to come as a requirement of the build.
build_options := '-Cbuild.requires=cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'
endif

# Each architecture takes minutes. Where a card is none of these, or its nvcc is too old, the build's default has PTX.
cards := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed 's/\..*/0/'))
compilable := 80 90 $(if $(system_nvcc),$(shell "$(system_nvcc)" --list-gpu-code | sed -n 's/^sm_120$$/120/p'),120)
ifneq ($(for_wheel),)
export CUDAARCHS ?= 80-real;90;100-real;120-real
else ifneq ($(if $(filter-out $(compilable),$(cards)),,$(cards)),)
export CUDAARCHS ?= $(subst $() ,;,$(cards:=-real))
endif
endif

# Installs the requirements of some extras without the package, which would be compiled again.
define install_extras
$(bin)/python -c 'import sys, tomllib; extras = tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"]; \
  print(*(line for name in sys.argv[1:] for line in extras[name]), sep="\n")' $(1) < pyproject.toml > $@.txt
$(bin)/pip install --quiet -r $@.txt
touch $@
endef

.PHONY: generate serve test test-native test-python install wheel lint lint-page format bazel sanitize sanitize-gpu mutants clean

generate: install
	$(bin)/jax-moe-offload generate --model="$(MODEL)" --resident=0.5 --prompt="$$JMO_PROMPT" $(ARGS)

serve: install $(VENV)/.serve
	exec $(bin)/jax-moe-offload serve --model="$(MODEL)" $(ARGS)

test: test-native test-python

test-python: install $(VENV)/.test
	$(bin)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

test-native:
	+$(native_tests)

install: $(VENV)/.package

# auditwheel gives it the oldest manylinux tag that this system's compiler and C library allow.
wheel: $(VENV)/.wheel | $(fetched_nvcc)
	rm -rf build/wheel
	$(bin)/python -m build --wheel -Cbuild-dir=build/wheel --outdir=build/wheel $(ARGS)
	PATH="$(abspath $(bin)):$$PATH" auditwheel repair --wheel-dir=dist build/wheel/*.whl

lint: install $(VENV)/.serve $(VENV)/.lint
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy
	@$(bin)/clang-format --dry-run --Werror $(cxx_files)

lint-page:
	$(BIOME) check --error-on-warnings $(ARGS)

format: $(VENV)/.lint
	$(bin)/ruff check --fix-only .
	$(bin)/ruff format .
	@$(bin)/clang-format -i $(cxx_files)

bazel:
	$(BAZEL) test --jobs=$(JOBS) $(ARGS) //:native_tests

sanitize:
	+$(native_tests) SANITIZE=thread
	+$(native_tests) SANITIZE=address,undefined

# Without XLA, since compute-sanitizer has crashed in processes with it. A fault in one tool does not stop the other.
sanitize-gpu: build/kernel_tests
	status=0; for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no $< $(ONLY) || status=1; done; exit $$status

build/kernel_tests: $(module_sources) $(wildcard ffi/kernel_tests/*) | $(VENV)/.created
	rm -f $(VENV)/.package
	JMO_KERNEL_TESTS=ON $(MAKE) install JMO_CUDA=ON
	touch -c $@

mutants:
	python3 ffi/tests/mutants.py

clean:
	rm -rf build dist bazel-*

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later was not found: name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(bin)/pip install --quiet 'pip>=23.1'
	touch $@

%/cuda12/bin/nvcc: | $(VENV)/.created
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || { echo "A wheel needs the nvcc of CUDA 12.8 or" \
	  "12.9, and a driver before 580 one of CUDA 12: name it with CUDACXX=..., or install micromamba to have it fetched" >&2; exit 1; }; \
	  "$$conda" create --yes --quiet --prefix $*/cuda12 --override-channels --channel conda-forge cuda-nvcc-impl=12.9

$(VENV)/.package: pyproject.toml $(module_sources) | $(VENV)/.created $(fetched_nvcc)
	@command -v $(firstword $(CXX)) >/dev/null || { echo "$(CXX) was not found: install GCC 11 or later" >&2; exit 1; }
	@echo "Installing JAX and compiling the native module, which takes a few minutes."
	$(bin)/pip install --quiet --editable '.$(if $(gpu_extra),[$(gpu_extra)])' $(build_options)
	touch $@

# With JAX's plugin again, since it and torch must agree on NVIDIA's libraries.
$(VENV)/.test: pyproject.toml | $(VENV)/.package
	$(call install_extras,test serve $(gpu_extra))

$(VENV)/.serve: pyproject.toml | $(VENV)/.package
	$(call install_extras,serve)

$(VENV)/.lint: pyproject.toml | $(VENV)/.created
	$(call install_extras,lint)

$(VENV)/.wheel: pyproject.toml | $(VENV)/.created
	$(call install_extras,wheel)
