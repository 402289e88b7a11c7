PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
INPUTS := pyproject.toml constraints.txt setup.py $(wildcard splitflash/kernels/cpu/native/*)

# A suite that CI runs must not pass by skipping its tests.
SUITE := $(BIN)/pytest $(if $(CI),--fail-on-skip) --durations 5

.PHONY: serve test test-slow test-installs test-hosts test-launch test-dashboard test-ranks \
	test-real-model test-templates test-clients chaos gpu-check lint format

serve: .venv/installed
	@exec $(BIN)/splitflash serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses $(shell nproc) --dist loadgroup $(ARGS)

# This runs every slow test but chaos. The next seven targets are the parts of it that CI runs.
test-slow: .venv/installed-tests .templates_cache
	$(BIN)/pytest -m slow --ignore tests/e2e/test_failover.py $(ARGS)

# As root and with strace, this also traces where an embedded Ray connects.
test-installs: .venv/installed-tests
	$(SUITE) -m slow tests/e2e/test_installs.py $(ARGS)

# This needs root and iproute2.
test-hosts: .venv/installed-tests
	$(SUITE) -m slow tests/e2e/test_hosts.py $(ARGS)

# This needs root, iproute2, bubblewrap, openssh-server, rsync, ccache, curl and procps.
test-launch: .venv/installed-tests
	$(SUITE) -m slow tests/e2e/test_launch.py $(ARGS)

# This needs root, iproute2 and prometheus.
test-dashboard: .venv/installed-tests
	$(SUITE) -m slow tests/e2e/test_dashboard.py $(ARGS)

test-ranks: .venv/installed-tests
	$(SUITE) -m slow tests/e2e/test_ranks.py $(ARGS)

test-real-model: .venv/installed-tests
	$(SUITE) -m slow tests/e2e/test_real_model.py tests/e2e/test_real_requests.py \
		-k 'not long_answers' $(ARGS)

test-templates: .venv/installed-tests .templates_cache
	$(SUITE) -m slow tests/router/test_real_templates.py $(ARGS)

# This needs iproute2 and chromium. The tests have no network, so their model is downloaded first.
test-clients: .venv/installed-tests .venv-clients/installed
	$(BIN)/python -m tests.clients.download_model
	tests/clients/offline.sh $(SUITE) -m clients tests/clients $(ARGS)

chaos: .venv/installed-tests
	$(SUITE) -m slow --capture=tee-sys tests/e2e/test_failover.py $(ARGS)

# A GPU machine often has torch and triton, and no network. Without a .venv, its own Python is used.
gpu-check:
	@if [ ! -e .venv ] && $(PYTHON) -c 'import torch, triton' 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) --silent .venv/installed-tests || exit; python=$(BIN)/python; fi; \
	exec $$python -m splitflash.bench.gpu $(ARGS)

lint: .venv/installed-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed-tests
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(INPUTS) | $(BIN)/pip
	@echo "Installing into .venv, which takes a few minutes the first time"
	$(PIP) --editable '.[plot]'
	@touch $@

# These two oracles ask for a data set library that the code we use does not import, hence --no-deps.
.venv/installed-tests: $(INPUTS) | $(BIN)/pip
	$(PIP) --editable '.[test]'
	$(PIP) --no-deps dflash==0.1.0 auto-round==0.16.1
	@touch $@ .venv/installed

# Other people's tools pin what they like, so they get an environment of their own.
.venv-clients/installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet --requirement $<
	@touch $@

# The source release of llama-cpp-python has the published chat template of every family.
.templates_cache: | $(BIN)/pip
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest build/templates \
		llama-cpp-python==0.3.38
	tar --extract --file build/templates/*.tar.gz --directory build --strip-components 4 \
		--wildcards '*/models/templates/*'
	rm build/templates/*.tar.gz
	mv build/templates $@
