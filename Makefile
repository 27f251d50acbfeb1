PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# The package's folders as one tree of links, for tools that do not follow setup.py's mapping.
TREE := $(VENV)/tree
FOLDERS := $(filter-out baton,$(patsubst %/__init__.py,%,$(wildcard */__init__.py)))

QUICK := tests/router tests/docs tests/released tests/kvtransfer/test_plan.py \
	$(patsubst %,tests/engine/test_%.py,engine pool sampler scheduler) \
	$(patsubst %,tests/frontend/test_%.py,parsers text turns words) \
	$(patsubst %,tests/kernels/test_%.py,native sampling) \
	$(patsubst %,tests/runtime/test_%.py,blocks config tasks)

# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve setup test quick lint format bench gpu-check chaos tree protos settings-page surface clean

# Left to itself, the router would see no reason to disaggregate on an idle cluster.
serve: ARGS ?= --disaggregation always
serve: $(VENV)/.installed $(VENV)/link  ## Start a cluster. Other flags go in ARGS="...".
	@exec $(BIN)/baton serve $(ARGS)

setup: $(VENV)/.dev $(VENV)/link tree  ## Install everything, the development tools too.

test: setup
	$(BIN)/pytest --numprocesses auto $(ARGS)

quick: setup  ## The cores, the text layer, the manual and the surface.
	$(BIN)/pytest -m "not slow" $(QUICK) $(ARGS)

bench: setup  ## Rewrites docs/performance.md, which says what to give in ARGS.
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu-check: export TRITON_INTERPRET = 0
gpu-check: setup  ## On a GPU: the kernels' tests, then their speed. Downloads no model.
	@$(BIN)/python -P benchmarks/gpu.py --find-gpu
	$(BIN)/pytest tests/gpu -k "not every_kernel_compiles"
	$(BIN)/python -P benchmarks/gpu.py $(ARGS)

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

settings-page: setup  ## What is written from runtime/settings/schema.py: its page, and the chart's schema.
	$(BIN)/python -P -m baton.cli.settings_page > docs/settings.md
	$(BIN)/python -P deploy/schema.py > deploy/baton/values.schema.json

surface: setup  ## Adds what is new to the list of what may never be removed.
	PYTHONPATH=tests $(BIN)/python -P -m support.surface

tree: | $(VENV)/.torch
	@rm -rf $(TREE) && mkdir -p $(TREE)/baton
	@for path in $(FOLDERS) baton/*.py $(dir $(wildcard baton/*/__init__.py)) baton/py.typed; do ln -s "../../../$$path" $(TREE)/baton/; done
	@ln -s ../../benchmarks ../../compose ../../deploy ../../setup.py ../../pyproject.toml $(TREE)/

clean:
	rm -rf $(VENV) build dist *.egg-info kernels/native/*.so kernels/native/*.failed

# torch goes first, so that no other package chooses its version.
$(VENV)/.torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Baton needs Python 3.11 or later; run make with PYTHON=python3.11")'
	@echo "Installing torch into $(VENV). This happens once, and can take a few minutes and 5 GB."
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) torch
	@touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml setup.py kernels/native/build.py $(wildcard kernels/native/csrc/*)
	@echo "Installing Baton and compiling its kernels."
	@$(PIP) --editable .
	@$(call extra,ucx) | $(PIP) --only-binary :all: --requirement /dev/stdin || \
		echo "UCX did not install here, so KV blocks will move over TCP."
	@touch $@

# In the folder above a clone named baton, Python would take that for an empty package, and never
# ask the editable install. A real package on its path comes first.
$(VENV)/link: | $(VENV)/.installed
	@$(BIN)/python -c 'import site, sys; print(sys.argv[1], file=open(site.getsitepackages()[0] + "/baton.pth", "w"))' "$(CURDIR)/$@"
	@mkdir $@ && ln -s ../../baton $@/baton

$(VENV)/.dev: $(VENV)/.installed
	@echo "Installing the development tools."
	@$(call extra,dev) | $(PIP) --requirement /dev/stdin
	@touch $@

# An extra's requirements. Asking pip for `.[extra]` would compile the kernels again.
extra = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$1"], sep="\n")'
