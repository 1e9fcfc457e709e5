PYTHON ?= python3
VENV ?= .venv
GUNICORN ?= gunicorn
# Each is looked for, and fetched if need be, only by a target that uses it.
OLDEST_PYTHON ?= $(call find_python,3.10)
NEWEST_PYTHON ?= $(call find_python,3.14)
DJANGO_PYTHON ?= $(call find_python,3.12)
find_python = $(or $(shell bash .ci/python $(1)),$(error Python $(1) is needed))
BIN := $(abspath $(VENV))/bin

.PHONY: demo lint quick test test-django matrix bench chaos docs prepare mysqlclient
.PHONY: quick-tests django-backend old-libraries

demo: $(VENV)/has-example
	cd examples/flask_app && exec "$(BIN)/gunicorn" -k gevent -c gsyncinvoke.conf app:app

lint: $(VENV)/has-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

# mypy uses one core, so the tests run beside it.
quick: $(VENV)/has-test
	@$(MAKE) --no-print-directory -j2 lint quick-tests

quick-tests:
	"$(BIN)/pytest" -q -n 2 -m "quick and not slow" $(ARGS)

test: prepare lint
	"$(BIN)/pytest" -n 4 $(ARGS)

# Django's tasks need Django 6, and that needs Python 3.12.
test-django:
	$(MAKE) django-backend PYTHON=$(DJANGO_PYTHON) VENV=.venv-django

django-backend: $(VENV)/has-test-django
	$(MAKE) mysqlclient
	"$(BIN)/pytest" -n 2 tests/integrations/test_django_backend.py $(ARGS)

matrix: .venv-mysql
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest GUNICORN='gunicorn==23.*'
	EVERY_DATABASE=1 MYSQLD="$(abspath .venv-mysql)/bin/mysqld" \
		$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest
	$(MAKE) old-libraries PYTHON=$(OLDEST_PYTHON) VENV=.venv-old-libraries

# The oldest that each integration accepts. Then those that cannot be installed beside them.
old-libraries: prepare
	"$(BIN)/pip" install -q -r tests/oldest-libraries.txt
	"$(BIN)/pytest" -n 4 tests/integrations
	"$(BIN)/pip" install -q --upgrade --no-deps --target "$(VENV)/sqlalchemy" SQLAlchemy==1.4.24
	WORKERS_SQLALCHEMY="$(abspath $(VENV))/sqlalchemy" "$(BIN)/pytest" -n 4 \
		tests/integrations/test_cancelling.py -k "not django and not psycopg]"
	"$(BIN)/pip" install -q Django==5.1 psycopg-pool==3.2.0 sentry-sdk==2.78.0
	SENTRY_OPTIONS='{"trace_lifecycle": "stream"}' "$(BIN)/pytest" tests/integrations \
		-k "own_pool or one_trace_runs"

bench: prepare $(VENV)/has-bench
	"$(BIN)/python" benchmarks/run.py $(ARGS)

chaos: prepare
	"$(BIN)/python" benchmarks/chaos.py $(ARGS)
	"$(BIN)/python" benchmarks/chaos_tasks.py $(TASK_ARGS)
	"$(BIN)/python" benchmarks/chaos_web.py $(WEB_ARGS)

docs: $(VENV)/has-test
	"$(BIN)/sphinx-build" -W docs docs/_build

# Thousands of processes import this code, and Python may have been told not to write bytecode.
prepare: $(VENV)/has-test
	@$(MAKE) --no-print-directory mysqlclient
	@"$(BIN)/python" -m compileall -q gsyncinvoke

mysqlclient:
	@"$(BIN)/python" -c "import MySQLdb" 2>/dev/null || "$(BIN)/pip" install -q mysqlclient 2>/dev/null \
		|| echo "mysqlclient did not build: apt-get install libmariadb-dev pkg-config"

.venv-mysql:
	micromamba create -y -p "$(abspath $@)" -c conda-forge mysql-server

$(VENV)/has-%: setup.py
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install -q -e ".[$*]" "$(GUNICORN)"
	touch $@
