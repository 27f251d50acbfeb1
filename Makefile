PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALL_UCX := PIP_QUIET=1 $(BIN)/python compose/install.py ucx pyproject.toml || \
	echo "UCX did not install here, so KV blocks will move over TCP."

# The package's folders as one tree of links, for tools that do not follow setup.py's mapping.
TREE := $(VENV)/tree
FOLDERS := $(filter-out baton,$(patsubst %/__init__.py,%,$(wildcard */__init__.py)))

# The default model on the native kernels does not need torch, which takes 5 GB. Other flags or
# another model may need it, as does a GPU, or a machine on which no kernels compiled.
GPU_DRIVERS := $(wildcard /dev/nvidiactl /dev/kfd /dev/dxg)
NEEDS_TORCH = $(or $(filter-out file,$(origin ARGS)),$(GPU_DRIVERS),$(if $(shell find kernels/native -name '*.so'),,yes))

.PHONY: serve torch setup test test-slow lint format bench gpu-check gpu-kit chaos tree protos settings-page surface clean

# Left to itself, the router would see no reason to disaggregate on an idle cluster.
serve: ARGS ?= --disaggregation always
serve: $(VENV)/.installed $(VENV)/link  ## Start a cluster. Other flags go in ARGS="...".
	@$(if $(NEEDS_TORCH),$(MAKE) --silent torch)
	@exec $(BIN)/baton serve $(ARGS)

torch: $(VENV)/.torch  ## For GPUs, the transformers back end, PyTorch's .bin checkpoints, and ranks on several hosts.

setup: $(VENV)/.dev $(VENV)/link tree  ## Install everything, the development tools too.

test: setup  ## All but the slow tests. A path in ARGS runs every test in it, slow or not.
	$(BIN)/pytest --numprocesses auto $(ARGS)

test-slow: setup  ## Installs, sanitizers, emulation, fuzzing, chaos, real models and real timeouts.
	$(BIN)/pytest --numprocesses auto -m slow $(ARGS)

bench: setup  ## The headline figures of docs/performance.md. ARGS names other benchmarks, and peers.
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu-check: setup  ## The kernels' tests, serving, failover and speed, on a GPU if there is one.
	$(BIN)/python deploy/kit/check.py $(ARGS)

gpu-kit: $(VENV)/.installed  ## The same, with an install, for a host with no network. ARGS takes --python and --cuda.
	$(BIN)/python deploy/kit/build.py $(ARGS)

chaos: setup  ## Faults under load, for some ten minutes. ARGS takes --seed and --only.
	PYTHONPATH=tests $(BIN)/python -P -m chaos $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(TREE) && $(BIN)/mypy --cache-dir ../mypy baton benchmarks compose deploy setup.py
	cd $(TREE) && $(BIN)/lint-imports --no-cache --no-logo

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: PROTO_OUT ?= $(TREE)
protos: setup
	PATH="$(BIN):$$PATH" $(BIN)/python -P -m grpc_tools.protoc -I $(TREE) $(addprefix baton/,$(wildcard protos/*.proto)) \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(PROTO_OUT))

settings-page: setup  ## What is written from runtime/settings/: its page, and the chart's schema.
	$(BIN)/python -P -m baton.cli.settings_page > docs/settings.md
	$(BIN)/python -P deploy/schema.py
	$(BIN)/python -P -m baton.launch.page

surface: setup  ## Adds what is new to the list of what may never be removed.
	PYTHONPATH=tests $(BIN)/python -P -m support.surface

tree: | $(VENV)/pyvenv.cfg
	@rm -rf $(TREE) && mkdir -p $(TREE)/baton
	@for path in $(FOLDERS) baton/*.py $(dir $(wildcard baton/*/__init__.py)) baton/py.typed; do ln -s "../../../$$path" $(TREE)/baton/; done
	@ln -s ../../benchmarks ../../compose ../../deploy ../../setup.py ../../pyproject.toml $(TREE)/

clean:
	rm -rf $(VENV) build dist gpu-kit gpu-report *.egg-info kernels/native/*.so kernels/native/*.failed

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Baton needs Python 3.11 or later; run make with PYTHON=python3.11")'
	@$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

# Baton and NIXL both ask for torch, so their dependencies are left to this file.
$(VENV)/.installed: pyproject.toml setup.py kernels/native/build.py $(shell find kernels/native/csrc -type f) | $(VENV)/pyvenv.cfg
	@echo "Installing Baton into $(VENV) and compiling its kernels."
	@$(call requirements,["dependencies"]) | grep -Ev '^(torch|transformers)\b' | $(PIP) --requirement /dev/stdin
	@$(PIP) --no-deps --editable .
	@$(INSTALL_UCX)
	@touch $@

$(VENV)/.torch: constraints.txt pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing torch and transformers. This happens once, and can take a few minutes and 5 GB."
	@$(call requirements,["dependencies"]) | grep -E '^(torch|transformers)\b' | $(PIP) --requirement /dev/stdin
	@$(INSTALL_UCX)
	@touch $@

# In the folder above a clone named baton, Python would take that for an empty package, and never
# ask the editable install. A real package on its path comes first.
$(VENV)/link: | $(VENV)/.installed
	@$(BIN)/python -c 'import site, sys; print(sys.argv[1], file=open(site.getsitepackages()[0] + "/baton.pth", "w"))' "$(CURDIR)/$@"
	@mkdir $@ && ln -s ../../baton $@/baton

$(VENV)/.dev: $(VENV)/.installed $(VENV)/.torch
	@echo "Installing the development tools."
	@$(call extra,dev) | $(PIP) --requirement /dev/stdin
	@touch $@

# Lists of requirements from pyproject.toml. Asking pip for `.[extra]` would compile the kernels again.
requirements = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]$1, sep="\n")'
extra = $(call requirements,["optional-dependencies"]["$1"])
