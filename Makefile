PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The tests of one file share its engine, so they stay in one worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# httpcore2 2.19, under the Hub's client, overflows on a timeout past 2^31 ms.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell printf '%s\n' $(HF_HUB_ETAG_TIMEOUT) 2000000 | sort -n | head -1)
endif

.PHONY: install demo guard test test-matrix lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15) and "vllm-probes needs Python 3.12 to 3.14: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

demo: install
	@$(BIN)/python examples/demo.py

guard: install
	$(BIN)/vllm-probes fit --model $(MODEL) --data examples/injection.jsonl --span tool --max-fpr 0.05 --out build/guard
	$(BIN)/vllm-probes serve $(MODEL) --policy examples/injection.yaml --host 127.0.0.1 $(FLAGS)

test: install
	$(PYTEST) -m 'not matrix'

test-matrix: install
	$(PYTEST) -m matrix

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
