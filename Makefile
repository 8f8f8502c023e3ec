PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-oldest test-oldest-plugins lint docs bench soak gpu

demo: $(VENV)/demo.installed
	$(BIN)/python examples/digits.py $(ARGS)

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow" $(ARGS)

test-slow: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m slow --durations=20 $(ARGS)

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --requirement .ci/oldest.txt --editable .
	.venv-oldest/bin/python -m pytest -n 2 --dist loadgroup -m "not slow" tests/engine tests/sinks tests/compat tests/test_*.py $(ARGS)

# The old peft cannot import a new torchao, and the old Trainer resumes a stream only in its first pass.
test-oldest-plugins: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/oldest-plugins --requirement .ci/oldest-plugins.txt
	PYTHONPATH=$(abspath $(VENV))/oldest-plugins $(BIN)/python -m pytest -p no:huggingface_hub tests/adapters \
		-k "outlives_a_kill and not (random or peft or (test_hf and stream))" $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs:
	$(PYTHON) docs/build_api.py

bench: $(VENV)/peers.installed
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/dev.installed
	$(BIN)/python -m tests.random_jobs
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu: $(VENV)/dev.installed $(VENV)/peers.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# aiobotocore lags behind the newest boto3. pip matches the two in seconds when they are installed
# first, and searches for ten minutes when they come with everything else.
$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	test $* != dev || $(BIN)/python -m pip install --quiet aiobotocore boto3
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
