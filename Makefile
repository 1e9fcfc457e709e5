PYTHON ?= python3
VENV ?= .venv
GUNICORN ?= gunicorn
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13
BIN := $(abspath $(VENV))/bin

.PHONY: demo test matrix bench chaos docs

demo: $(VENV)/has-example
	cd examples/flask_app && exec "$(BIN)/gunicorn" -k gevent -c gsyncinvoke.conf app:app

test: $(VENV)/has-test
	@"$(BIN)/python" -c "import MySQLdb" 2>/dev/null || "$(BIN)/pip" install -q mysqlclient 2>/dev/null \
		|| echo "mysqlclient did not build: apt-get install libmariadb-dev pkg-config"
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/pytest" -n 4

matrix:
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest GUNICORN='gunicorn==23.*'
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest

bench: $(VENV)/has-bench
	"$(BIN)/python" benchmarks/run.py $(ARGS)

chaos: $(VENV)/has-example
	"$(BIN)/python" benchmarks/chaos.py $(ARGS)

docs: $(VENV)/has-test
	"$(BIN)/sphinx-build" -W docs docs/_build

$(VENV)/has-%: setup.py
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install -q -e ".[$*]" "$(GUNICORN)"
	touch $@
