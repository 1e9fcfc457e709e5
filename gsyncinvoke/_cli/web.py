"""`web`: the dashboard, with no application to mount it in."""

import contextlib
import os
import secrets
from functools import partial
from urllib.parse import urlencode

import click

from .._core import discovery
from .._core.errors import ConfigError
from .._launcher.readings import read_servers
from .options import app_option
from .tasks.queues import Application, database_errors

_TOKEN_VARIABLE = "GSYNCINVOKE_WEB_TOKEN"
_SHORTEST_TOKEN = 16


@click.command()
@app_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8790,
    show_default=True,
    help="0 takes any free port.",
)
@click.option("--read-only", is_flag=True, help="Allow no changes.")
@click.option("--temp-dir", metavar="DIR", help="Look only at servers whose temp_dir this is.")
def web(apps: tuple[str, ...], port: int, read_only: bool, temp_dir: str | None) -> None:
    """Serve the dashboard on 127.0.0.1, behind a token that it prints.

    Without -A, it shows the pools and the blocking lines of all of this user's servers.

    The token is new at each start, unless GSYNCINVOKE_WEB_TOKEN gives one.
    """
    try:
        from ..web._local import ADDRESS, LocalDashboard, listen
        from ..web._pools import ServerPages
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from None

    token = os.environ.get(_TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN:
        raise ConfigError(
            f"{_TOKEN_VARIABLE} is too short. Use {_SHORTEST_TOKEN} characters or more."
        )
    names, queue = _find_pools_and_queue(Application(apps)) if apps else (None, None)
    pages = ServerPages(partial(read_servers, temp_dir), names)
    application = LocalDashboard(pages, queue, token, "read" if read_only else "write")
    try:
        server = listen(application, port)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with "
            "--port."
        ) from None
    click.echo(f"http://{ADDRESS}:{server.port}/?{urlencode({'token': token})}")
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


def _find_pools_and_queue(app: Application) -> tuple[list[str], object]:
    pools = [each for each in app.definitions if isinstance(each, discovery.PoolDefinition)]
    if not app.definitions:
        raise ConfigError(
            f"Importing {', '.join(app.spec.modules)} made no SyncInvoker and no TaskQueue. "
            "Name the module that makes them with -A, or leave -A out to see what blocks."
        )
    with database_errors():
        queue = app.queue if len(pools) < len(app.definitions) else None
    return [pool.settings.name for pool in pools], queue
