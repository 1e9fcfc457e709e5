PYTHON ?= python3
VENV ?= .venv
GUNICORN ?= gunicorn
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
BIN := $(abspath $(VENV))/bin

.PHONY: demo lint quick test matrix bench chaos docs prepare

demo: $(VENV)/has-example
	cd examples/flask_app && exec "$(BIN)/gunicorn" -k gevent -c gsyncinvoke.conf app:app

lint: $(VENV)/has-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

quick: lint
	"$(BIN)/pytest" -q -n 2 -m "quick and not slow" $(ARGS)

test: prepare lint
	"$(BIN)/pytest" -n 4 $(ARGS)

matrix: .venv-mysql
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest GUNICORN='gunicorn==23.*'
	MYSQLD="$(abspath .venv-mysql)/bin/mysqld" $(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest

bench: prepare $(VENV)/has-bench
	"$(BIN)/python" benchmarks/run.py $(ARGS)

chaos: prepare
	"$(BIN)/python" benchmarks/chaos.py $(ARGS)
	"$(BIN)/python" benchmarks/chaos_tasks.py $(TASK_ARGS)

docs: $(VENV)/has-test
	"$(BIN)/sphinx-build" -W docs docs/_build

# Thousands of processes import this code, and Python may have been told not to write bytecode.
prepare: $(VENV)/has-test
	@"$(BIN)/python" -c "import MySQLdb" 2>/dev/null || "$(BIN)/pip" install -q mysqlclient 2>/dev/null \
		|| echo "mysqlclient did not build: apt-get install libmariadb-dev pkg-config"
	@"$(BIN)/python" -m compileall -q gsyncinvoke tests/apps

.venv-mysql:
	micromamba create -y -p "$(abspath $@)" -c conda-forge mysql-server

$(VENV)/has-%: setup.py
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install -q -e ".[$*]" "$(GUNICORN)"
	touch $@
