PYTHON ?= python3
BIN := .venv/bin
# The GPU libraries are large, so they are installed only where there is a card to use them. They need an older torch.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[gpu]')
TORCH := $(if $(GPU),2.11.0,2.13.0)
INSTALL := $(BIN)/pip install --quiet torch==$(TORCH) --editable

.PHONY: serve test

serve: .venv/installed
	exec $(BIN)/baton serve $(ARGS)

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.$(GPU)'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@
