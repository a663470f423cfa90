# Each target does its own set-up into .venv, and needs the network only for what is missing.
#
#   make demo [TEXT=file]   train a small GPT, beside PyTorch's attention
#   make test               C++ and Python tests; those that need a GPU are skipped without one
#   make bench              time Clearhead beside the installed peers
#   make results            on an H100, refresh every report in benchmarks/results/ and the tables that show them
#   make wheel              one wheel for every Python and PyTorch, in dist/
#   make lint               clang-format, clang-tidy, ruff and mypy
#   make sanitize           C++ tests under the address, undefined-behaviour and thread sanitizers
#   make ledger [OLD=build] list the GPU kernels' hashes, registers and spills, or compare them with another build's
#   make                    only build
#
# ARGS goes to the demo, pytest or the benchmarks. docs/building.md has the other variables.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc 2>/dev/null || echo 2)

# The kernels take minutes to compile, so by default they are built only where they can run, or for these goals.
NEED_KERNELS := %wheel ledger %-spills test-architectures
NVCC := $(shell command -v $(or $(CUDACXX),nvcc) || command -v $(or $(CUDA_HOME),$(CUDA_PATH),/usr/local/cuda)/bin/nvcc)
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
CUDA ?= $(if $(and $(or $(NVCC),$(PREBUILT)),$(or $(GPU),$(filter $(NEED_KERNELS),$(MAKECMDGOALS)))),ON,OFF)
ifeq ($(filter ON OFF,$(CUDA)),)
  $(error CUDA is '$(CUDA)'. Use ON or OFF)
endif
ifeq ($(CUDA),OFF)
  export CUDA_VISIBLE_DEVICES :=
  $(if $(GPU),$(warning Leaving the GPU unused, since $(if $(NVCC),CUDA is OFF,nvcc is not on the PATH)))
endif

# The CMake setting, with its default as the argument.
architectures = "CLEARHEAD_CUDA_ARCHITECTURES=$(or $(CLEARHEAD_CUDA_ARCHITECTURES),$(1))"

KIND := $(if $(filter ON,$(CUDA)),cuda,cpu)
BUILD ?= $(or $(PREBUILT),build/$(KIND))
VENV_PYTHON := $(abspath $(VENV))/bin/python
BASE_PYTHON := $(or $(shell command -v $(PYTHON)),$(error PYTHON is '$(PYTHON)', which is not on the PATH))
export PATH := $(abspath $(VENV))/bin:$(PATH):$(dir $(BASE_PYTHON))
export PYTHONPATH := $(abspath $(BUILD))/python$(if $(PYTHONPATH),:$(PYTHONPATH))
# With relative paths, ccache shares objects between build folders.
export CCACHE_BASEDIR ?= $(CURDIR)

require = @"$(BASE_PYTHON)" tools/prepare_venv.py "$(VENV)" $(1)
# Through env, because some versions of make look a command up in the PATH that they started with.
CMAKE := env cmake
compile = $(if $(PREBUILT),,$(CMAKE) --build "$(BUILD)" --parallel $(JOBS) $(1))

.PHONY: build configure demo bench results test test-cpp test-package test-python wheel test-wheel lint sanitize clean
.PHONY: test-architectures sweep-transformers ledger check-spills record-spills
.NOTPARALLEL:

build: configure
	$(call compile,--target clearhead_python)

configure:
ifdef PREBUILT
	$(call require,run)
else
	$(call require,run build $(if $(filter ON,$(CUDA)),cuda))
	$(CMAKE) -S . -B "$(BUILD)" -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(VENV_PYTHON)" \
	  -DCLEARHEAD_WITH_CUDA=$(CUDA) $(if $(filter ON,$(CUDA)),-D$(call architectures,native)) $(CMAKE_ARGS)
endif

demo: build
	"$(VENV_PYTHON)" -m clearhead.demo $(if $(TEXT),"$(patsubst ~/%,$(HOME)/%,$(TEXT))") $(ARGS)

bench: build
	$(call require,cli)
	"$(VENV_PYTHON)" -m clearhead.cli bench $(ARGS)

results: build
	$(call require,cli)
	PYTHONUNBUFFERED=1 "$(VENV_PYTHON)" benchmarks/refresh.py $(ARGS)

test: test-cpp $(if $(PREBUILT),,test-package) test-python

test-cpp: configure
	$(call compile)
	@if [ -f "$(BUILD)/clearhead_tests" ]; then "$(BUILD)/clearhead_tests" --gtest_brief=1; \
	else echo "SKIPPED the C++ tests: they need GoogleTest, which Debian calls libgtest-dev."; fi

# Builds and runs the C++ example as a user would, against the installed package.
test-package: configure
	$(call compile,--target clearhead)
	$(CMAKE) --install "$(BUILD)" --prefix "$(BUILD)/installed" >/dev/null
	$(CMAKE) -S examples/cpp -B "$(BUILD)/example" -G Ninja --log-level=WARNING \
	  -DCMAKE_PREFIX_PATH="$(abspath $(BUILD))/installed"
	$(CMAKE) --build "$(BUILD)/example"
	"$(BUILD)/example/packed_attention"

# Compiles a few kernels for every GPU of a wheel, and most for the oldest, which takes a fraction of the time of all.
test-architectures: configure
	$(if $(filter OFF,$(CUDA)),$(error make $@ needs CUDA=ON))
	$(call compile,--target clearhead_ampere_sample clearhead_oldest_sample)

# Idle threads must sleep, or they take the cores from other workers and ranks.
test-python: build
	$(call require,cli test $(if $(filter ON,$(FRAMEWORKS)),frameworks))
	OMP_WAIT_POLICY=passive "$(VENV_PYTHON)" -m pytest $(ARGS)

sweep-transformers: build
	$(call require,test)
	ARCHITECTURES=all OMP_WAIT_POLICY=passive "$(VENV_PYTHON)" -m pytest tests/python/test_transformers_sweep.py $(ARGS)

LEDGER = "$(VENV_PYTHON)" tools/kernel_ledger.py

ledger: build
	$(LEDGER) $(if $(OLD),compare "$(patsubst ~/%,$(HOME)/%,$(OLD))",list) "$(BUILD)" $(ARGS)

check-spills record-spills: build
	$(LEDGER) $(@:-spills=) "$(BUILD)"

# auditwheel tags the wheel with the oldest system that it runs on, and fails if it needs any library but PyTorch's.
# The compiler is named because scikit-build-core would pick another name for it than CMake, and so miss ccache.
wheel:
	$(call require,run build wheel $(filter cuda,$(KIND)))
	rm -rf build/wheel-untagged dist/clearhead-*.whl
	CXX="$${CXX:-c++}" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) "$(VENV_PYTHON)" -m build --wheel --no-isolation \
	  --skip-dependency-check -C build-dir="$(BUILD)-wheel" -C cmake.define.CLEARHEAD_WITH_CUDA=$(CUDA) \
	  -C cmake.define.$(call architectures,all) --outdir build/wheel-untagged
	"$(VENV_PYTHON)" -m auditwheel repair --exclude libtorch_cpu.so --exclude libc10.so --patcher none -w dist \
	  build/wheel-untagged/*.whl

test-wheel: wheel
	"$(VENV_PYTHON)" tools/check_wheel.py dist/clearhead-*.whl

CPP_FILES = $(shell find include src tests examples benchmarks -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

lint: configure
	$(call require,cli lint)
	@command -v clang-format >/dev/null && command -v run-clang-tidy >/dev/null || \
	  { echo "make lint needs clang-format and clang-tidy, from the packages of those names."; exit 1; }
	"$(VENV_PYTHON)" -m ruff check .
	"$(VENV_PYTHON)" -m ruff format --check .
	"$(VENV_PYTHON)" -m mypy
	@clang-format --dry-run --Werror $(CPP_FILES)
	run-clang-tidy -p "$(BUILD)" -j $(JOBS) -quiet '\.cpp$$'

sanitize:
	$(call require,build)
	for kind in address,undefined thread; do \
	  tree=build/sanitize-$${kind%,*}; \
	  $(CMAKE) -S . -B $$tree -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	    -DCLEARHEAD_WITH_CUDA=OFF -DCLEARHEAD_WITH_TORCH=OFF -DCLEARHEAD_SANITIZE=$$kind $(CMAKE_ARGS) && \
	  $(CMAKE) --build $$tree --parallel $(JOBS) --target clearhead_tests && \
	  $$tree/clearhead_tests --gtest_brief=1 || exit 1; \
	done

clean:
	rm -rf build dist
