# Looked up outside the checkout, where pyenv would insist on Heroku's .python-version.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The tests mostly wait on sockets, so more processes than cores still helps.
# With worksteal, neighbouring tests stay together and no process is left with the slow ones.
# Bytecode caching is forced on, or each process would compile the package and the tests again.
# A deadlocked test prints its threads' stacks and fails after five minutes.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist worksteal \
	-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true

.PHONY: install run demo test test-system lint docs tools lock bench bench-cost bench-scaling bench-quota bench-outage stress test-real-model test-live

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gemini-bridge needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements.txt -e '.[dev]'
	touch $@

run: install
	@exec $(BIN)/gunicorn app:app

demo: install
	@exec $(BIN)/python -m tests.support.demo

test: install
	$(PYTEST) -m 'not system'

test-system: install
	$(PYTEST) -m system

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/python -m tests.support.command_reference

# Real agents and JavaScript SDKs, for the tests that drive them.
tools:
	npm install --prefix .tools --ignore-scripts --no-audit --no-fund --no-update-notifier \
		@google/gemini-cli@0.72.0 @google/genai@2.32.0 \
		@openai/codex@0.177.4 ai@7.1.24 @ai-sdk/openai@4.0.145 @ai-sdk/google@4.0.139 \
		@anthropic-ai/claude-code@2.1.358
	node .tools/node_modules/@anthropic-ai/claude-code/install.cjs
	npm install --prefix .tools/oidc --ignore-scripts --no-audit --no-fund --no-update-notifier \
		oidc-provider@9.17.0
	$(PYTHON) -m venv .tools/adk
	.tools/adk/bin/python -m pip install --quiet --disable-pip-version-check google-adk==2.17.1

lock: install
	$(PIP) uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make lock' pyproject.toml -o requirements.txt

bench: install
	$(BIN)/python -m bench.speed $(ARGS)

bench-cost: install
	$(BIN)/python -m bench.cost $(ARGS)

bench-scaling: install
	$(BIN)/python -m bench.scaling $(ARGS)

bench-quota: install
	$(BIN)/python -m bench.quota $(ARGS)

bench-outage: install
	$(BIN)/python -m bench.outage $(ARGS)

stress: install
	$(BIN)/python -m bench.stress $(ARGS)

test-real-model: install
	$(BIN)/pytest tests/real_model/checks.py

# Spends up to 40 requests of a real Google key.
test-live: install
	@$(BIN)/python -m tests.live $(ARGS)
