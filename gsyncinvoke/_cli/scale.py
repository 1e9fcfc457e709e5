"""The `scale` command."""

import os
import time

import click

from .._core.settings import MAX_WORKERS
from .._core.text import printable
from .._launcher.readings import PoolReading, read_servers
from .._protocol import slots
from .._protocol.table import State, Table
from .options import NO_POOL, temp_dir_option

_LONGEST_WAIT = 60.0
_POLL_INTERVAL = 0.05


@click.command()
@click.argument("name")
@click.argument("workers", metavar="N", type=click.IntRange(1, MAX_WORKERS))
@click.option("--server-pid", type=int, help="Which server, if several have a pool of this name.")
@temp_dir_option
def scale(name: str, workers: int, server_pid: int | None, temp_dir: str | None) -> None:
    """Resize the running pool NAME to N workers.

    A worker that is no longer wanted finishes its call first. A reload or a restart goes back to
    the number in the code. A pool with max_workers can still grow from N.
    """
    pool = _choose(_find_pools(temp_dir), name, server_pid)
    table = Table(pool.table_path)
    before = table.size[0]
    slots.resize(table, workers)
    give_up = time.monotonic() + _LONGEST_WAIT
    while True:
        has_settled = _has_settled(table)
        if not _is_in_service(pool):
            raise click.ClickException(
                f"Pool {name!r} was not resized, because its server was reloaded or stopped "
                "meanwhile. After a reload, run this command again."
            )
        if table.size[0] != workers:
            raise click.ClickException(
                f"Another command has set pool {name!r} to {table.size[0]} workers meanwhile."
            )
        if has_settled:
            break
        if time.monotonic() > give_up:
            raise click.ClickException(
                f"Pool {name!r} is set to {workers} workers, but is not there yet. "
                "See `gsyncinvoke status` and the server's error log."
            )
        time.sleep(_POLL_INTERVAL)
    click.echo(f"Pool {name!r} has gone from {before} to {workers} workers.")


def _find_pools(temp_dir: str | None) -> list[PoolReading]:
    return [pool for server in read_servers(temp_dir) for pool in server.all_pools]


def _is_in_service(pool: PoolReading) -> bool:
    pools = _find_pools(os.path.dirname(os.path.dirname(pool.table_path)))
    return any(each.table_path == pool.table_path and each.state != "retired" for each in pools)


def _choose(pools: list[PoolReading], name: str, server_pid: int | None) -> PoolReading:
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


def _has_settled(table: Table) -> bool:
    """Workers that the supervisor has added under load are its own business."""
    states, size = bytes(table.state), table.current_size()
    return all(state in (State.IDLE, State.BUSY) for state in states[: table.size[0]]) and not any(
        state in (State.IDLE, State.STARTING) or (state == State.BUSY and not table.retire[slot])
        for slot, state in enumerate(states[size:], size)
    )
