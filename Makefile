VENV ?= .venv
READY := $(VENV)/.ready

.PHONY: run install test test-slow test-stacks lint docs record-methods

run: $(READY)  ## the demo; on your own data: make run ARGS="--data PATH"
	@$(VENV)/bin/python local_runner.py $(ARGS)

install: $(READY)

test: $(READY)
	$(VENV)/bin/python -m pytest -m "not slow" --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(READY)
	$(VENV)/bin/python -m pytest -m slow --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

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
