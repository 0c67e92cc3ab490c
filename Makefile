PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo lab test test-install lint references bench notebooks screenshot

demo: $(VENV)/.base
	$(BIN)/shardviz demo

lab: $(VENV)/.base
	$(BIN)/jupyter lab nbs/00_tour.ipynb

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-install: $(VENV)/.test
	$(BIN)/pytest tests/install -m clean_install -rP $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy shardviz
	$(BIN)/lint-imports

references: $(VENV)/.references

bench: $(VENV)/.references
	@$(BIN)/python -m tests.benchmarks $(ARGS)

notebooks: $(VENV)/.test
	$(BIN)/python scripts/run_notebooks.py $(ARGS)

screenshot: $(VENV)/.test
	$(BIN)/python -m scripts.readme_screenshot

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardviz needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	sh scripts/install_torch.sh $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable '.[$*]'
	@touch $@

$(VENV)/.references: tests/requirements.txt $(VENV)/.test
	$(INSTALL) --requirement tests/requirements.txt
	$(INSTALL) --no-deps torchrec==1.8.0 triton
	@touch $@
