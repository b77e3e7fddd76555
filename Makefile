MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -rs -n 2 --dist loadfile

.PHONY: serve lint quick test

serve: .venv/serve.installed
	$(BIN)/longreach serve "$(MODEL)" $(FLAGS)

lint: .venv/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(PYTEST) -m "not slow"

test: lint
	$(PYTEST)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/test.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[test]"
	touch $@ .venv/serve.installed
