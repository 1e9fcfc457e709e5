import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'"(.+)"', (HERE / "gsyncinvoke/_core/version.py").read_text())[0]

TASKS = ["cronsim>=2.6", "SQLAlchemy>=2.0.16", "tzdata"]
WEB = ["Jinja2>=3.1", "Werkzeug>=3.0"]
METRICS = ["prometheus_client>=0.17"]
EXAMPLE = ["Flask>=3.0", *TASKS, *METRICS, *WEB]
# What every test needs.
HARNESS = [
    *TASKS,
    "docutils",
    "hypothesis",
    "psycopg[binary,pool]",
    "psycopg2-binary",
    "Pygments",
    "PyMySQL",
    "pytest",
    "pytest-timeout",
    "pytest-xdist>=3.2",
]
# tokenizers 1.0 has another interface, and needs Python 3.11.
MODEL_EXAMPLE = ["Flask>=3.0", "huggingface_hub>=0.34", "numpy", "onnxruntime", "tokenizers<1"]

setup(
    name="gsyncinvoke",
    version=VERSION,
    description="Blocking calls and durable tasks for gunicorn + gevent, in supervised processes",
    long_description=(HERE / "README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    python_requires=">=3.10",
    packages=find_packages(include=["gsyncinvoke", "gsyncinvoke.*"]),
    package_data={"gsyncinvoke": ["py.typed"], "gsyncinvoke.web": ["templates/*", "static/*"]},
    install_requires=[
        "click>=8.1",
        "cloudpickle>=3.0",
        "gevent>=24.10.1",
        # The extra brings `packaging`, which gunicorn's gevent worker imports.
        "gunicorn[gevent]>=23.0",
        "psutil>=5.9",
        "rich>=13.0",
        # On macOS it crashes around a fork.
        'setproctitle>=1.3.3; sys_platform != "darwin"',
        "tblib>=3.0",
    ],
    extras_require={
        "tasks": TASKS,
        "metrics": METRICS,
        "web": WEB,
        "example": EXAMPLE,
        "model-example": MODEL_EXAMPLE,
        "test": [
            *EXAMPLE,
            *HARNESS,
            *MODEL_EXAMPLE,
            "alembic",
            "axe-playwright-python",
            "bcrypt",
            "build",
            "Django",
            "fastapi",
            "Flask-SQLAlchemy",
            "import-linter",
            "mypy",
            "numpy",
            "opentelemetry-instrumentation-sqlalchemy",
            "opentelemetry-sdk",
            "pg8000",
            "requests",
            "ruff",
            "selenium",
            "sentry-sdk",
            "setuptools>=70.1",
            "Sphinx",
            "structlog",
            "tqdm",
            "types-gevent",
            "types-psutil",
            "uvicorn-worker",
        ],
        "test-django": [*HARNESS, "Django>=6"],
        "bench": [
            *EXAMPLE,
            *MODEL_EXAMPLE,
            "asyncpg",
            "gipc",
            "gunicorn>=25",
            "huey",
            "litserve",
            "matplotlib",
            "mosec",
            "numpy",
            "Pebble",
            "pgqueuer",
            "uvloop",
            "procrastinate",
            "psycogreen",
            "psycopg[binary,pool]",
            "psycopg2-binary",
        ],
    },
    entry_points={"console_scripts": ["gsyncinvoke = gsyncinvoke._cli:main"]},
    classifiers=[
        "Framework :: Flask",
        "Operating System :: MacOS",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3 :: Only",
        "Typing :: Typed",
    ],
)
