PYTHON ?= python3
VENV ?= .venv
MINIO ?= minio
TRAINERS ?= $(VENV)/trainers
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-served test-promises soak test-minio test-install test-trainers lint docs bench constraints

demo: $(VENV)/.runs
	$(BIN)/feedmill tokenize examples/text/config.yaml
	$(BIN)/feedmill inspect out/demo --samples 2
	$(BIN)/feedmill verify out/demo

test: $(VENV)/.develops
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4

test-slow: $(VENV)/.develops
	$(BIN)/pytest -q -m slow --numprocesses auto --maxprocesses 4

test-served: $(VENV)/.develops
	$(BIN)/pytest -q -m served

test-promises: $(VENV)/.develops
	$(BIN)/pytest -q -m quick

soak: $(VENV)/.develops
	$(BIN)/pytest -q -m "" --soak tests/promises

test-minio: $(VENV)/.develops
	$(BIN)/pytest -q -m '' --minio $(MINIO) tests/core

test-install: $(VENV)/.develops
	$(BIN)/pytest -q -m install

test-trainers: $(VENV)/.develops $(TRAINERS)/trl/.ready $(TRAINERS)/llamafactory/.ready
	TRAINERS=$(abspath $(TRAINERS)) $(BIN)/pytest -q -m trainers

$(TRAINERS)/trl/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 trl==1.21.0
	touch $@

# Only what its loader of data imports, and not its web interface.
$(TRAINERS)/llamafactory/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 'transformers<5' 'datasets<=4' 'accelerate<=1.11' \
		'peft<=0.18.1' 'trl<=0.24' einops omegaconf pillow scipy
	$(@D)/bin/python -m pip install --quiet --no-deps llamafactory==0.9.5
	touch $@

lint: $(VENV)/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/.develops
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(BIN)/feedmill deployments > deployments/prefect.yaml

bench: $(VENV)/.develops
	$(if $(and $(CORPUS),$(CENSUS),$(MODELS)),,$(error Name the data: make bench CORPUS=corpus.jsonl CENSUS=folder MODELS=folder))
	$(INSTALL) '.[bench]'
	$(BIN)/python benchmarks/text.py $(CORPUS)
	$(BIN)/python benchmarks/families.py $(CORPUS) $(MODELS)/tokenizers
	$(BIN)/python benchmarks/growth.py $(CORPUS)
	$(BIN)/python benchmarks/excluding.py $(CORPUS)
	$(BIN)/python benchmarks/overheads.py $(CORPUS)
	$(BIN)/python benchmarks/terabytes.py $(CORPUS)
	$(BIN)/python benchmarks/instructions.py $(CORPUS)
	$(BIN)/python benchmarks/chats.py $(CORPUS) $(MODELS)/tokenizers/qwen3
	$(BIN)/python benchmarks/tables.py $(CENSUS)
	$(BIN)/python benchmarks/rankers.py
	$(BIN)/python benchmarks/embeddings.py
	$(BIN)/python benchmarks/noisy_embeddings.py
	$(BIN)/python benchmarks/captures.py
	$(BIN)/python benchmarks/servers.py
	$(BIN)/python benchmarks/features.py $(CORPUS) --via command python served
	$(BIN)/python benchmarks/features.py $(CORPUS) --via command python served --scale 10

# Pins what is installed now.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "feedmill needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.develops: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.runs
