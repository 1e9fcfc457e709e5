"""The `status` command."""

import contextlib
import json
import time

import click
from rich.live import Live

from ..output import make_console
from .snapshot import Snapshot
from .view import NO_POOL, snapshot_view

_WATCH_INTERVAL = 1.0

temp_dir_option = click.option(
    "--temp-dir",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Look only at servers whose temp_dir this is.",
)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", "live", is_flag=True, help="Keep a live view, with rates and latency.")
@temp_dir_option
def status(as_json: bool, live: bool, temp_dir: str | None) -> None:
    """Show this user's running pools and dispatchers.

    Exits with 1 if there are none, if a pool has no live worker, or if a server with no pool has
    no running dispatcher.
    """
    if live:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(temp_dir, as_json)
        return
    snapshot = Snapshot(temp_dir)
    if as_json:
        click.echo(json.dumps(snapshot.as_json()))
    if snapshot.is_empty:
        raise click.ClickException(NO_POOL)
    if not as_json:
        make_console().print(snapshot_view(snapshot))
    if problem := snapshot.problem():
        raise click.ClickException(f"{problem} The server's error log says why.")


def _watch(temp_dir: str | None, as_json: bool) -> None:
    """On a terminal, one view that changes. Otherwise one view, or line of JSON, after another."""
    console = make_console()
    in_place = console.is_terminal and not as_json
    earlier = None
    with (
        Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live
    ):
        while True:
            snapshot = Snapshot(temp_dir)
            if as_json:
                print(json.dumps(snapshot.as_json()), flush=True)
            elif live:
                live.update(snapshot_view(snapshot, earlier or snapshot), refresh=True)
            else:
                console.print(snapshot_view(snapshot, earlier or snapshot))
            earlier = snapshot
            time.sleep(_WATCH_INTERVAL)
