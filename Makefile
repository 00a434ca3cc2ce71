PYTHON ?= python3
BIN := .venv/bin
TOOLS := $(HOME)/.cache/snapstore-dev
NPM_BIN := PATH="$$PATH:$(TOOLS)/conda/bin" $(TOOLS)/console/node_modules/.bin
# A third worker starves Firecracker's emulated host, whose timer ticks cost the same however little it runs.
TESTS := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
BENCHMARKS := engine age bucket serving sandbox idle_memory past history warm templates streams freed gateway scale console
export PYTHON
# Tests start hundreds of processes, and each would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-console test quick test-long test-deploy lint bench simulate soak clean

demo:
	@scripts/setup demo
	@if scripts/setup has-guests; then $(BIN)/snapbox demo; \
	else echo "The sandbox half of the demo needs QEMU and mmdebstrap, so it is left out."; fi
	$(BIN)/python -m benchmarks.engine_demo

demo-console:
	@scripts/setup demo
	$(BIN)/snapbox demo --console

test:
	@scripts/setup test
	$(TESTS) --durations=15

quick:
	@scripts/setup python
	$(TESTS) -q -m "not (slow or s3 or postgres or guest or firecracker or long or deploy)"

test-long:
	@scripts/setup test
	$(BIN)/pytest -m long

# A process for each file: threads of E2B's SDK would stay behind in the last file's network namespace.
test-deploy:
	@scripts/setup deploy
	failed=0; for file in tests/deploy/test_*.py; do $(BIN)/pytest -m deploy $$file || failed=1; done; exit $$failed

lint:
	@scripts/setup lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(NPM_BIN)/tsc --project tests/console/npm
	$(NPM_BIN)/biome check --error-on-warnings --config-path tests/console/npm lifecycle/console

bench:
	@scripts/setup bench
	$(BIN)/pytest benchmarks/test_kernels.py --benchmark-enable -q
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.plots

simulate:
	@scripts/setup python
	$(BIN)/python -m tests.simulation.scenario 0 10000
	PYTHONHASHSEED=0 $(BIN)/python -m tests.cluster.scenario 0 20000
	PYTHONHASHSEED=0 $(BIN)/python -m tests.cluster.history 0 5000

soak:
	@scripts/setup test
	$(BIN)/python -m benchmarks.soak

clean:
	rm -rf .venv build *.egg-info snapstore/*.so
