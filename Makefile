# Every target sets up what it needs, in .venv. `sanitize` and `lint-native` also need doctest
# (Debian: doctest-dev).

PYTHON ?= python3
TORCH ?= torch==2.13.0
TENSORFLOW ?= 2.22.*
JOBS ?= $(shell nproc)
TEST_JOBS ?= 2

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
INSTALL := $(VENV)/bin/pip install --quiet --disable-pip-version-check
NATIVE := $(shell find native -type f)
CPP := $(filter %.cc %.h,$(NATIVE) $(wildcard tests/native/*))
# The longest come first, so that the short ones fill the end.
SUITES := tests/tf tests/api tests/pytorch tests/launch
SUITES += $(filter-out $(SUITES),$(sort $(shell find tests -name 'test_*.py' | cut -d/ -f1,2)))

.PHONY: $(SUITES) demo test bench setup linters lint lint-python lint-native format sanitize wheel

demo: setup
	$(VENV)/bin/adaptrun -np 2 python examples/pytorch_digits.py

# Tests often wait, so folders run side by side. Each reports when it has finished.
test: setup
	$(MAKE) --no-print-directory --keep-going --output-sync --jobs $(TEST_JOBS) $(SUITES)

$(SUITES): setup
	MAKEFLAGS= $(VENV)/bin/pytest $@

bench: setup
	$(VENV)/bin/adaptrun bench

setup: $(VENV)/built $(VENV)/tensorflow

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "setuptools>=77" nanobind cmake ninja
	touch $@

$(VENV)/torch: $(VENV)/created
	$(INSTALL) "$(TORCH)"
	touch $@

# tf-keras would pull in the GPU build of TensorFlow as well.
$(VENV)/tensorflow: $(VENV)/created
	$(INSTALL) "tensorflow-cpu==$(TENSORFLOW)"
	$(INSTALL) --no-deps "tf-keras==$(TENSORFLOW)"
	touch $@

$(VENV)/built: $(VENV)/torch pyproject.toml setup.py $(NATIVE)
	$(INSTALL) --no-build-isolation --editable ".[openmpi,examples,bench,test]"
	touch $@

$(VENV)/linters: $(VENV)/created lint-requirements.txt
	$(INSTALL) --requirement lint-requirements.txt
	touch $@

linters: $(VENV)/linters

lint: lint-python lint-native

# mypy cannot follow setup.py's mapping of folders, so it gets them as they are installed.
lint-python: setup $(VENV)/linters
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r adaptrain examples *.py build/typed/
	cp -r launch frameworks/* build/typed/adaptrain/
	cd build/typed && mypy --config-file ../../pyproject.toml --cache-dir ../mypy .

TIDY := xargs -n 1 -P $(JOBS) clang-tidy --quiet -p build/tidy
# .clang-tidy keeps the analyzer out of the standard library, where a smart pointer frees memory.
TIDY_SMART_POINTERS := --config='{Checks: "-*,clang-analyzer-cplusplus.NewDelete*", \
	WarningsAsErrors: "*", ExtraArgsBefore: [-Xclang, -analyzer-config, -Xclang, max-nodes=10000]}'

lint-native: $(VENV)/linters
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP)
	$(VENV)/bin/cmake -S native -B build/tidy -GNinja -DADAPTRAIN_TESTS=ON -DADAPTRAIN_UNITY=OFF \
		-DPython_EXECUTABLE=$(VENV)/bin/python --log-level=WARNING
	echo $(filter %.cc,$(CPP)) | $(TIDY)
	grep -lE '\.(get|release|reset)\(\)' $(filter %.cc,$(CPP)) | $(TIDY) $(TIDY_SMART_POINTERS)

format: $(VENV)/linters
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CPP)

sanitize: sanitize-address sanitize-thread

sanitize-address: SANITIZERS := address,undefined
sanitize-thread: SANITIZERS := thread
# The other tests have one thread.
sanitize-thread: CASES := --source-file='*runner_test.cc,*transport_test.cc'

# Older thread sanitizers cannot cope with today's address randomisation, hence setarch.
sanitize-%: $(VENV)/created
	$(VENV)/bin/cmake -S native -B build/$* -GNinja --log-level=WARNING \
		-DADAPTRAIN_PYTHON=OFF -DADAPTRAIN_TESTS=ON -DADAPTRAIN_SANITIZE=$(SANITIZERS)
	$(VENV)/bin/cmake --build build/$* -j $(JOBS)
	timeout 900 setarch -R build/$*/tests/native_tests $(CASES)

wheel: $(VENV)/created
	$(VENV)/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .
