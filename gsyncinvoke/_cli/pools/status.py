"""`status` and `scale`."""

import contextlib
import json
import time

import click

from ..._core.settings import MAX_WORKERS
from ..._core.text import printable
from ..._launcher.servers import RunningPool, find_pools, read_pools
from ..._protocol.table import State, Table
from ..output import make_console
from .view import NO_POOL, pool_view, watch

_SCALE_WAIT = 60.0

_temp_dir = click.option(
    "--temp-dir",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Look only at servers whose temp_dir this is.",
)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", "live", is_flag=True, help="Keep a live view, with rates and latency.")
@_temp_dir
def status(as_json: bool, live: bool, temp_dir: str | None) -> None:
    """Show every running pool of this user.

    Exits with 1 when there is none, or when one has no live worker.
    """
    if live:
        with contextlib.suppress(KeyboardInterrupt):
            watch(temp_dir, as_json)
        return
    pools = [reading for _, reading in read_pools(find_pools(temp_dir))]
    if as_json:
        click.echo(json.dumps({"pools": pools}))
    else:
        for pool in pools:
            make_console().print(pool_view(pool))
    if not pools:
        raise click.ClickException(NO_POOL)
    # A reload's old pool may be leaving, and its new one still starting.
    alive = {
        (pool["name"], pool["server_pid"])
        for pool in pools
        if any(worker["state"] in ("idle", "busy") for worker in pool["workers"])
    }
    for pool in pools:
        if (pool["name"], pool["server_pid"]) not in alive:
            raise click.ClickException(
                f"Pool {pool['name']!r} has no live worker. The server's error log says why."
            )


@click.command()
@click.argument("name")
@click.argument("workers", metavar="N", type=click.IntRange(1, MAX_WORKERS))
@click.option("--server-pid", type=int, help="Which server, if several have a pool of this name.")
@_temp_dir
def scale(name: str, workers: int, server_pid: int | None, temp_dir: str | None) -> None:
    """Resize the running pool NAME to N workers.

    A worker that is no longer wanted finishes its call first. A reload or a restart goes back to
    the number in the code.
    """
    table = Table(_choose(find_pools(temp_dir), name, server_pid).table_path)
    before, table.size[0] = table.size[0], workers
    give_up = time.monotonic() + _SCALE_WAIT
    while not _has_settled(table, workers):
        if time.monotonic() > give_up:
            raise click.ClickException(
                f"Pool {name!r} is set to {workers} workers, but is not there yet. "
                "See `gsyncinvoke status` and the server's error log."
            )
        time.sleep(0.02)
    click.echo(f"Pool {name!r} has gone from {before} to {workers} workers.")


def _choose(pools: list[RunningPool], name: str, server_pid: int | None) -> RunningPool:
    if not pools:
        raise click.ClickException(NO_POOL)
    servers = {
        pool.server_pid: pool
        for pool in pools
        if pool.name == name and server_pid in (None, pool.server_pid)
    }
    if len(servers) == 1:
        return servers.popitem()[1]
    choices = (f"{printable(p.name)} (server {p.server_pid})" for p in servers.values() or pools)
    known = ", ".join(dict.fromkeys(choices))
    if servers:
        raise click.ClickException(
            f"Several servers have a pool {name!r}. Choose with --server-pid: {known}."
        )
    raise click.ClickException(f"No such pool is running. These are: {known}.")


def _has_settled(table: Table, size: int) -> bool:
    states = bytes(table.state)
    return all(state in (State.IDLE, State.BUSY) for state in states[:size]) and not any(
        state in (State.IDLE, State.STARTING) or (state == State.BUSY and not table.retire[row])
        for row, state in enumerate(states[size:], size)
    )
