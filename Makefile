VENV ?= .venv
READY := $(VENV)/.ready
PYTEST := $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run install test-unit test test-slow test-engines test-stacks lint docs record-methods

run: $(READY)  ## the demo; on your own data: make run ARGS="--data PATH"
	@$(VENV)/bin/python local_runner.py $(ARGS)

install: $(READY)

test-unit: $(READY)
	$(PYTEST) -m "not (integration or slow or engines)" $(ARGS)

test: $(READY)
	$(PYTEST) -m "not (slow or engines)" $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

test-engines: $(READY)
	scripts/install_engines.sh
	$(PYTEST) -m engines -rsf $(ARGS)

test-stacks:
	scripts/test_stacks.sh

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(READY)
	$(VENV)/bin/python scripts/settings_reference.py > docs/settings.md

record-methods: $(READY)  ## after raising a version in modules/methods.py
	$(VENV)/bin/python -m tests.methods.record $(ARGS)

$(READY): uv.lock pyproject.toml
	@scripts/environment.sh $(VENV)
	@touch $@
