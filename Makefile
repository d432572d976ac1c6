# By default each target installs what it needs into a local virtual environment.
# With PYTHON=..., it uses that environment as it is, and installs nothing.

ifdef PYTHON
python = $(PYTHON)
bench_python = $(PYTHON)
else
python = .venv/bin/python
bench_python = .venv-bench/bin/python
needs = .venv/has-$(1)
needs_peers = .venv-bench/has-peers
needs_pycuda = $(1)/has-pycuda
WINDOWS_PYTHON ?= $(if $(shell command -v micromamba),.venv-windows)
endif

PREFIX ?= /usr/local
LIBGOMP_LICENSE ?= /usr/share/doc/libgomp1/copyright /usr/share/common-licenses/GPL-3
integration_tests = $(wildcard tests/integrations/test_dask*.py tests/integrations/test_torch*.py)
mingw = x86_64-w64-mingw32-gcc-posix
python_version = $(shell $(python) -c 'import sysconfig; print(sysconfig.get_python_version())')
python_tag = $(subst .,,$(python_version))

.PHONY: build demo dist test test-wide test-dist test-cuda check-gpu sanitize torch lint bench
.PHONY: test-integrations test-all dist-windows test-platforms test-models bench-cuda clean
.PHONY: lib install-lib test-lib
.PRECIOUS: %/bin/python

# The tests start hundreds of interpreters, which should not each compile NumPy again.
unexport PYTHONDONTWRITEBYTECODE

build: $(call needs,build)
	$(python) setup.py --quiet build_ext --inplace

lib: $(call needs,build)
	$(python) -m libcyloss.build

install-lib: $(call needs,build)
	$(python) -m libcyloss.install "$(PREFIX)" "$(DESTDIR)"

demo: build $(call needs,demo)
	$(python) -m examples.digits

# The wheel is built from the sdist. auditwheel, which needs patchelf, bundles OpenMP's runtime, and
# setuptools packs the LICENSE files that it finds.
dist: $(call needs,dist)
	rm -rf dist build/unrepaired
	$(python) -m build --no-isolation --sdist --outdir dist
	mkdir -p build/unrepaired
	tar -xf dist/*.tar.gz -C build/unrepaired --strip-components=1
	cat $(LIBGOMP_LICENSE) > build/unrepaired/LICENSE.libgomp
	$(python) -m build --no-isolation --wheel --outdir build/unrepaired build/unrepaired
	$(python) -m auditwheel repair --wheel-dir dist build/unrepaired/*.whl
ifeq ($(and $(WINDOWS_PYTHON),$(shell command -v $(mingw))),)
	@echo "No wheel for Windows: see docs/platforms.md for what it needs."
else
	$(MAKE) dist-windows
endif

# The modules hold MinGW's runtime libraries.
dist-windows: $(call needs,dist) $(WINDOWS_PYTHON:%=%/python.exe)
	$(if $(WINDOWS_PYTHON),,$(error WINDOWS_PYTHON must name the folder of a Python for Windows))
	rm -rf build/windows
	$(python) -m build --no-isolation --sdist --outdir build/windows
	tar -xf build/windows/*.tar.gz -C build/windows --strip-components=1
	cp /usr/share/doc/mingw-w64-common/copyright build/windows/LICENSE.mingw-w64
	cat /usr/share/doc/gcc-mingw-w64-base/copyright /usr/share/common-licenses/GPL-3 \
		> build/windows/LICENSE.gcc
	CC=$(mingw) CFLAGS="-DNDEBUG -fwrapv -I$(abspath $(WINDOWS_PYTHON))/include" \
	LDSHARED="$(mingw) -shared -s" LDFLAGS=$(abspath $(WINDOWS_PYTHON))/python$(python_tag).dll \
	SETUPTOOLS_EXT_SUFFIX=.cp$(python_tag)-win_amd64.pyd \
	$(python) -m build --no-isolation --wheel -C--build-option=--plat-name=win_amd64 \
		--outdir dist build/windows

test: build $(call needs,test)
	$(python) -m pytest -n 2 --quick $(integration_tests:%=--ignore=%) $(ARGS)

test-integrations: build $(call needs,test) $(call needs,torch)
	$(python) -m pytest -n 2 $(integration_tests) $(ARGS)

# Both of the above, with the slow tests, and with every combination on each instruction set.
test-all: build $(call needs,test) $(call needs,torch)
	$(python) -m pytest -n 2 $(ARGS)

# With LIBCYLOSS set, the tests of the C-level API call the library that is installed there.
test-lib: build $(call needs,test)
	$(MAKE) install-lib PREFIX=build/installed DESTDIR=
	LIBCYLOSS=$(abspath build/installed) $(python) -m pytest -n 2 tests/library \
		$(patsubst %,tests/c_api/test_c_%.py,memory options statuses values) $(ARGS)

test-wide: build $(call needs,test)
	$(python) -m tests.builds.wide_kernels
	$(python) -m pytest -n 2 --wide $(ARGS)

test-dist: build $(call needs,test) $(call needs,dist)
	$(python) -m pytest -n 2 --dist loadgroup tests/distribution $(ARGS)

test-platforms: build $(call needs,test) $(call needs,dist)
	$(python) -m pytest -n 2 --dist loadgroup tests/platforms $(ARGS)

# Downloads two GPT-2 models, 900 MB, from Hugging Face.
test-models: build $(call needs,test) $(call needs,torch)
	$(python) -m pytest tests/models $(ARGS)

test-cuda: build $(call needs,test) $(call needs,torch) $(call needs_pycuda,.venv)
	$(python) -m pytest -n 2 --cuda $(ARGS)

check-gpu: build $(call needs,test) $(call needs_pycuda,.venv)
	$(python) tests/cuda/check.py $(ARGS)

sanitize: build $(call needs,test)
	$(python) -m tests.builds.sanitize $(ARGS)

# A large download, so the tests beside PyTorch skip until this has run.
torch: $(call needs,torch)

lint: $(call needs,lint)
	$(python) -m ruff check
	$(python) -m ruff format --check
	PATH="$(dir $(python)):$$PATH" cython-lint $$(find cyloss examples libcyloss tests -name '*.pyx' -o -name '*.px[di]')
	$(python) -m mypy

bench: build $(needs_peers)
	$(bench_python) -m benchmarks $(ARGS)

bench-cuda: build $(needs_peers) $(call needs_pycuda,.venv-bench)
	$(bench_python) -m benchmarks.cuda $(ARGS)

clean:
	rm -rf build dist *.egg-info
	find cyloss \( -name '*.so' -o -name '*.pyd' \) -delete

%/bin/python:
	python3 -m venv $*
	$@ -m pip install --quiet 'pip>=25.1'

.venv/has-%: pyproject.toml | .venv/bin/python
	$(python) -m pip install --quiet --no-compile --group $*
	touch $@

.venv-windows/python.exe: | $(call needs,dist)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge \
		--platform win-64 python=$(python_version)

.venv-bench/has-peers: benchmarks/requirements.txt | .venv-bench/bin/python
	$(bench_python) -m pip install --quiet -r $<
	touch $@

.venv/has-pycuda .venv-bench/has-pycuda: %/has-pycuda: | %/bin/python
	$*/bin/python -m tests.standin.install_pycuda
	touch $@
