# Every target does its own set-up, in .venv/ and .cache/. See docs/internals/development.md.
PYTHON ?= $(shell python3.11 -V >/dev/null 2>&1 && echo python3.11 || echo python3)
BIN := $(CURDIR)/.venv/bin
WITH_TOOLS := . .cache/tools.env &&
# One worker more than there are cores, as many tests wait for a sandbox or a server.
WORKERS := $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
PYTEST_FLAGS := -n $(WORKERS) --maxprocesses 4 --dist worksteal -ra $(ARGS)
PYTEST := "$(BIN)/pytest" $(PYTEST_FLAGS)
MEASURED := $(if $(COVERAGE),-p pytest_cov --cov --cov-append --cov-report=)
# The sandbox works differently without root, so `test-plain` runs these again as a plain user.
PLAIN ?= tests/sandbox tests/repo tests/snapshot tests/store tests/drivers/portable \
	tests/drivers/test_contract.py tests/cli/test_commands.py tests/cli/test_exec.py
# These start terminals, trials, or other people's clients, servers and browsers, which takes minutes.
SERVICES := tests/drivers/remote tests/integrations tests/machines tests/server tests/web \
	tests/cli/chat tests/cli/test_standby.py tests/wrap tests/trials tests/benchmarks
# Each of these has a target of its own.
APART := tests/programs tests/agents tests/images tests/adapters tests/providers
ADAPTERS := harbor inspect_ai minisweagent pydantic_ai
ADAPTERS_PYTEST := .cache/adapters/bin/pytest -p anyio -ra --timeout 600 tests/adapters $(ARGS)

# What differs between Pythons and their builds.
PORTED := tests/drivers/test_contract.py tests/sandbox/test_live_lifecycle.py tests/cli/test_exec.py \
	tests/agent tests/middleware/test_processes.py tests/trials/test_samples.py

# What depends most on the kernel.
ON_KERNEL := tests/drivers/test_contract.py $(addprefix tests/sandbox/test_live_state.py::test_, \
	'listening_unix_socket[home]' system_v_objects_are_shared_with_later_commands \
	protection_keys_stay_allocated_and_in_force)

.PHONY: test test-plain test-services test-programs test-agents test-images test-adapters test-providers test-newest test-old-kernel test-model lint pytest coverage proofs trials demo bench acceptance format tools install clean

# The tools download while the linters work.
test: install
	$(MAKE) --no-print-directory -j2 lint tools
	$(MAKE) --no-print-directory -o tools pytest

lint: install
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

pytest: install tools
	$(WITH_TOOLS) $(PYTEST) $(MEASURED) $(if $(ARGS),,$(addprefix --ignore=,$(SERVICES) $(APART)))

test-plain: tools
	$(WITH_TOOLS) PYTHON="$(BIN)/python" scripts/as-plain-user $(PYTEST) $(if $(ARGS),,$(PLAIN))

test-services: tools
	scripts/get-tools temporal weed
	$(WITH_TOOLS) $(PYTEST) $(MEASURED) $(SERVICES)

test-programs: tools
	scripts/get-tools home app mariadb java clients wheel
	$(WITH_TOOLS) $(PYTEST) tests/programs
ifeq ($(shell id -u),0)
	$(WITH_TOOLS) PYTHON="$(BIN)/python" scripts/as-plain-user $(PYTEST) tests/programs
endif

# Other people's agents run only where they can reach nothing but the tests' scripted model.
test-agents: install
	scripts/get-tools criu node tmux chromium bwrap socat agents debian
	$(WITH_TOOLS) scripts/offline $(PYTEST) tests/agents
ifeq ($(shell id -u),0)
	$(WITH_TOOLS) PYTHON="$(BIN)/python" scripts/offline scripts/as-plain-user $(PYTEST) tests/agents
endif

# Users and owners work in three ways: for root, with subordinate ids, and with one id.
IMAGES := $(or $(ARGS),tests/images tests/sandbox/test_images.py)
test-images: install
	scripts/get-tools criu tmux tiny musl skopeo buildah containers uidmap debian
	$(WITH_TOOLS) scripts/with-builders "$(BIN)/pytest" -ra $(IMAGES)
ifeq ($(shell id -u),0)
	$(WITH_TOOLS) PYTHON="$(BIN)/python" scripts/with-builders scripts/as-plain-user "$(BIN)/pytest" -ra $(IMAGES)
	$(WITH_TOOLS) SUBORDINATE_IDS=1 PYTHON="$(BIN)/python" scripts/with-builders scripts/as-plain-user "$(BIN)/pytest" -ra $(IMAGES)
endif

# As root first, and then as a plain user with subordinate ids, which buildah needs.
test-adapters: install
	scripts/get-tools criu tiny debian buildah uidmap adapters verifiers
	"$(BIN)/mypy" --python-executable .cache/adapters/bin/python --python-version 3.12 --cache-dir .cache/adapters/mypy \
		--follow-imports silent $(ADAPTERS:%=src/forkback/integrations/%.py)
	$(WITH_TOOLS) scripts/offline $(ADAPTERS_PYTEST)
ifeq ($(shell id -u),0)
	$(WITH_TOOLS) PYTHON=.cache/adapters/bin/python SUBORDINATE_IDS=1 scripts/offline scripts/as-plain-user $(ADAPTERS_PYTEST)
endif

test-providers: install
	scripts/get-tools providers
	$(WITH_TOOLS) scripts/offline .cache/providers/bin/pytest $(PYTEST_FLAGS) tests/providers

test-newest: tools
	scripts/get-tools python
	"$(BIN)/uv" pip install -q --python .cache/python/bin/python --compile-bytecode -r requirements-dev.txt -e .
	.cache/python/bin/python -m compileall -q src
	$(WITH_TOOLS) .cache/python/bin/pytest $(PYTEST_FLAGS) $(if $(ARGS),,$(PORTED))

test-old-kernel: install
	scripts/get-tools criu qemu
	PYTHON="$(BIN)/python" scripts/on-debian-kernel "$(BIN)/pytest" -v --tb=short --timeout 900 \
		$(or $(ARGS),-k 'not portable' $(ON_KERNEL))

coverage: install
	"$(BIN)/coverage" report
	@"$(BIN)/coverage" erase

proofs: install
	scripts/get-tools lean
	$(WITH_TOOLS) lake --dir proofs build
	$(WITH_TOOLS) "$(BIN)/pytest" proofs $(ARGS)

test-model: install
	scripts/get-local-model
	FORKBACK_TEST_MODEL=1 "$(BIN)/pytest" tests/models/test_local_model.py $(ARGS)

trials: install
	@scripts/get-tools criu
	$(WITH_TOOLS) FORKBACK_LONG_TRIALS=1 "$(BIN)/pytest" -sv --timeout 0 tests/trials $(ARGS)

demo: install
	@scripts/get-tools criu
	@$(WITH_TOOLS) "$(BIN)/forkback" demo $(ARGS)

bench: install
	@scripts/get-tools criu chromium temporal weed debian node agents home app redis postgres
	$(WITH_TOOLS) "$(BIN)/python" -m benchmarks $(ARGS)

acceptance: install
	@scripts/get-tools criu
	$(WITH_TOOLS) PYTHON="$(BIN)/python" scripts/acceptance $(ARGS)

format: install
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

tools: install
	scripts/get-tools

# Compiled here because neither a plain user nor PYTHONDONTWRITEBYTECODE lets imports do it.
install: .venv/installed
	@"$(BIN)/python" -m compileall -q src

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install -q -c requirements-dev.txt uv
	"$(BIN)/uv" pip install -q --python "$(BIN)/python" --compile-bytecode -r requirements-dev.txt -e .
	@touch $@

clean:
	rm -rf .venv .cache .*_cache .hypothesis dist proofs/.lake
