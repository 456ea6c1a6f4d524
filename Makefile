PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .cache/tensorflow-2.16
BAZEL := $(BIN)/bazel
CONFIG := tools/bazel/config.bzl
LIBRARY = bazel-bin/mxrec/$$(sed -n 's/^OPS_LIBRARY = "\(.*\)"/\1/p' $(CONFIG))
PIP_BUILD = MXREC_OPS_LIBRARIES="$$PWD/$(LIBRARY)" $(BIN)/pip --quiet
CPP = $(shell find cc benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu')
THREADED_TESTS = $(shell grep -rlE 'ThreadPool|EveryWay|<thread>|<future>' --include='*_test.cc' cc/core)

# Or each of the tests' many processes would compile the Python that it imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo build test test-slow test-oldest sanitize lint format docs bench clean
.PHONY: oldest-environment wheel check-wheel local-wheel check-install

demo: build
	$(BIN)/mxrec demo $(ARGS)

# Puts the op library beside the Python sources, so that plain pytest and `import mxrec` work.
build: $(BAZEL) $(CONFIG)
	$(BAZEL) build //:ops
	install -m 755 $(LIBRARY) mxrec/
	test -x $(BIN)/mxrec || $(PIP_BUILD) install --no-build-isolation --no-deps --editable .

test: build $(VENV)/mpich $(VENV)/triton
	$(BAZEL) test //... $(ARGS)

test-slow: build $(VENV)/mpich $(VENV)/triton $(VENV)/openvino
	$(BIN)/pytest -q --tb=short -m slow -n 2 --dist loadfile $(ARGS)

test-oldest: $(BAZEL) oldest-environment
	tools/test_oldest.sh $(OLDEST)

oldest-environment: $(OLDEST)/.installed

sanitize: $(BAZEL) $(CONFIG)
	$(BAZEL) test --config=asan //cc/core/...
	$(BAZEL) test --config=tsan $(THREADED_TESTS:.cc=)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP) && echo "clang-format: clean"

format: $(VENV)/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CPP)

wheel: $(VENV)/.installed
	$(BIN)/python -m tools.build_wheel

check-wheel: wheel
	$(BIN)/python -m tools.check_wheel $(ARGS)

# Holds only the library of `make build` or `make cuda`, for machines like this one.
local-wheel: build
	$(PIP_BUILD) wheel --no-build-isolation --no-deps --wheel-dir dist .
	@ls dist/*-linux_*.whl

check-install: $(VENV)/.installed
	$(BIN)/python -m tools.check_install $(ARGS)

docs: $(VENV)/.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: build $(VENV)/triton
	$(BIN)/python -m benchmarks.run $(ARGS)

include tools/cuda.mk

clean:
	-$(BAZEL) clean
	rm -rf build dist site mxrec/*.so $(CONFIG) .configure.bazelrc

$(VENV)/.installed: requirements-dev.txt
	tensorflow=$$($(PYTHON) -c 'import configure; print(*configure.default_requirements())') && \
	  $(PYTHON) -m venv $(VENV) && \
	  $(BIN)/pip install --quiet -r requirements-dev.txt $$tensorflow
	touch $@

$(OLDEST)/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile \
	  'tensorflow==2.16.*' 'keras==3.15.*' tensorflow-io==0.37.1 'pyarrow<21' pytest \
	  filelock fsspec msgspec
	touch $@

# Apart from Open MPI, whose programs have the same names.
$(VENV)/mpich: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --prefix $@ 'mpich>=4.3'

# Its gRPC client needs a newer protobuf than KServe allows.
$(VENV)/triton: | $(VENV)/.installed
	$(BIN)/python -m venv $@
	$@/bin/pip install --quiet 'tritonclient[http,grpc]'

# Without its dependencies, which are NumPy and a package that reports its use.
$(VENV)/openvino: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --target $@ openvino

$(BAZEL): .bazelversion $(VENV)/.installed
	$(BIN)/python -m tools.get_bazel $@

$(CONFIG): configure.py $(VENV)/.installed
	$(BIN)/python configure.py
