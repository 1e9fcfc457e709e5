"""`tasks` and its verbs."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import click

from ..._core.errors import ConfigError, Error
from ..._core.text import printable
from ..options import StrictGroup, app_option
from .arguments import combine, read_older_than, read_param, read_params, read_run_at
from .foreground import run, task_id, watch, work
from .listing import print_json, print_schedules, print_task, print_tasks
from .queues import Application, database_errors

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(cls=StrictGroup)
@app_option
@click.pass_context
def tasks(context: click.Context, apps: tuple[str, ...]) -> None:
    """Submit, watch and steer tasks.

    \b
    Example:
      gsyncinvoke tasks -A drivers submit SendCoupon --param coupon=7
      gsyncinvoke tasks -A drivers watch 1
    """
    context.obj = Application(apps)
    context.with_resource(database_errors())


for _command in (run, watch, work):
    tasks.add_command(_command)


def _read_with(read: Callable[[str], object]) -> Callable[..., object]:
    """An option's callback, which reads each value that was given."""

    def callback(_: click.Context, option: click.Parameter, given: Any) -> object:
        if option.multiple:
            return list(map(read, given))
        return None if given is None else read(given)

    return callback


@tasks.command()
@click.argument("name")
@click.option(
    "--params",
    metavar="JSON",
    callback=_read_with(read_params),
    help="The task's parameters. @FILE reads a file, and - reads standard input.",
)
@click.option(
    "--param",
    "pairs",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_read_with(read_param),
    help="One parameter. VALUE is JSON or plain text. May be repeated.",
)
@click.option("--owner", help="Whose task it is.")
@click.option("--key", help="While a task with this key is unfinished, print its id instead.")
@click.option("--lock", help="Tasks with the same lock run one at a time, oldest first.")
@click.option("--priority", default=0, help="A higher one starts sooner.")
@click.option(
    "--run-at",
    metavar="TIME",
    callback=_read_with(read_run_at),
    help="Not before this time: '2030-01-31 09:00Z', '2030-01-31 09:00 Europe/Berlin', 'in 2h'.",
)
@click.pass_obj
def submit(
    app: Application,
    /,
    name: str,
    params: Any,
    pairs: list[tuple[str, Any]],
    **options: Any,
) -> None:
    """Store a task or job, and print its id."""
    params, name = combine(params, pairs), app.admin.match_name(name)
    click.echo(app.queue.submit(name, params, **options))


@tasks.command("list")
@click.option("--name", help="Only those with this name.")
@click.option("--owner", help="Only this owner's.")
@click.option(
    "--status",
    multiple=True,
    help="Only those pending, running, paused, done, failed or cancelled. May be repeated.",
)
@click.option("--offset", default=0, help="Skip this many.")
@click.option("--limit", default=20, show_default=True, help="Show at most this many.")
@_json
@click.pass_obj
def list_tasks(
    app: Application, /, as_json: bool, name: str | None, status: tuple[str, ...], **wanted: Any
) -> None:
    """List tasks and jobs, the newest first."""
    statuses = [part for each in status for part in each.split(",")]
    found = app.queue.search(
        name=name and app.admin.match_name(name), status=statuses or None, **wanted
    )
    if as_json:
        print_json(list(map(vars, found)))
    else:
        print_tasks(found)


@tasks.command()
@task_id
@click.option("--offset", default=0, help="Skip this many failed items.")
@click.option(
    "--limit", default=100, show_default=True, help="Show at most this many failed items."
)
@_json
@click.pass_obj
def show(app: Application, task_id: int, offset: int, limit: int, as_json: bool) -> None:
    """Show a task, what it waits for, its failed items and their tracebacks."""
    report = app.admin.report(task_id)
    info, fields = report.task, {**vars(report.task), "waits_for": report.waits_for}
    failures = app.queue.failures(task_id, offset=offset, limit=limit)
    if as_json:
        print_json({**fields, "failures": list(map(vars, failures))})
        return
    print_task(fields, failures)
    if (more := info.fail - offset - len(failures)) > 0:
        click.echo(f"{more} more failed; see them with --offset {offset + len(failures)}.")


_ids = click.argument("ids", metavar="ID...", type=int, nargs=-1, required=True)


def _ids_or_all(command: Callable[..., None]) -> Callable[..., None]:
    for add in (
        click.option("--dry-run", is_flag=True, help="With --all: only count them."),
        click.option("--owner", help="With --all: only this owner's."),
        click.option("--name", help="With --all: only those with this name."),
        click.option("--all", "is_all", is_flag=True, help="All that match, in place of ids."),
        click.argument("ids", metavar="[ID]...", type=int, nargs=-1),
    ):
        command = add(command)
    return command


@tasks.command()
@_ids
@click.pass_obj
def pause(app: Application, ids: tuple[int, ...]) -> None:
    """Start no more of these tasks' items."""
    _for_each(ids, partial(_change, app, "pause"))


@tasks.command()
@_ids
@click.pass_obj
def resume(app: Application, ids: tuple[int, ...]) -> None:
    """Continue paused tasks."""
    _for_each(ids, partial(_change, app, "resume"))


@tasks.command()
@_ids_or_all
@click.pass_obj
def cancel(app: Application, /, ids: tuple[int, ...], **options: Any) -> None:
    """End tasks permanently."""
    if not _change_all(app, "cancel", ids, **options):
        _for_each(ids, partial(_change, app, "cancel"))


@tasks.command()
@_ids_or_all
@click.option("--in-doubt", is_flag=True, help="Also the items that may have had their effect.")
@click.pass_obj
def retry(app: Application, /, ids: tuple[int, ...], in_doubt: bool, **options: Any) -> None:
    """Run tasks' failed items again."""

    def retry_one(task_id: int) -> None:
        count = app.queue.retry(task_id, in_doubt=in_doubt)
        info = app.queue.get(task_id)
        click.echo(f"Task {task_id} is {info.status}; failed items to run again: {count}.")
        if not in_doubt and any(each.in_doubt for each in app.queue.failures(task_id, limit=1)):
            click.echo("Items in doubt are left out. --in-doubt runs them too.")

    if not _change_all(app, "retry", ids, in_doubt=in_doubt, **options):
        _for_each(ids, retry_one)


def _change(app: Application, verb: str, task_id: int) -> None:
    changed = getattr(app.queue, verb)(task_id)
    status = app.queue.get(task_id).status
    if not changed:
        raise ConfigError(f"Cannot {verb} task {task_id}: it is {status}.")
    click.echo(f"Task {task_id} is {status}.")


def _for_each(ids: tuple[int, ...], change: Callable[[int], None]) -> None:
    """One id that cannot be changed does not stop the others."""
    problems = []
    for each in dict.fromkeys(ids):
        try:
            change(each)
        except Error as error:
            problems.append(str(error))
    if problems:
        raise click.ClickException("\n".join(dict.fromkeys(problems)))


def _change_all(
    app: Application,
    verb: str,
    ids: tuple[int, ...],
    is_all: bool,
    name: str | None,
    owner: str | None,
    dry_run: bool,
    in_doubt: bool = False,
) -> bool:
    """False if there are ids to change instead."""
    has_filter = name is not None or owner is not None
    if ids and not (is_all or has_filter or dry_run):
        return False
    if ids or not is_all:
        raise click.UsageError("Give ids, or give --all. --name, --owner and --dry-run need --all.")
    if verb == "cancel" and not has_filter:
        raise click.UsageError("--all would cancel everything. Add --name or --owner.")
    name = name and app.admin.match_name(name)
    if dry_run:
        wanted = app.queue._filter(name, owner)
        count = app.queue._access.run("read", lambda s: s.count_changes(verb, wanted, in_doubt))
    elif verb == "retry":
        count = app.queue.retry_all(name=name, owner=owner, in_doubt=in_doubt)
    else:
        count = app.queue.cancel_all(name=name, owner=owner)
    done = f"Would {verb}" if dry_run else {"retry": "Retried", "cancel": "Cancelled"}[verb]
    click.echo(f"{done} {count} task{'' if count == 1 else 's'}.")
    if name and not count and name not in app.admin.names:
        click.echo(f"No task named {printable(name)} is registered.", err=True)
    elif verb == "retry" and not count and not in_doubt:
        click.echo("What is in doubt runs again only with --in-doubt.", err=True)
    return True


@tasks.command()
@click.option(
    "--older-than",
    default="30d",
    show_default=True,
    metavar="AGE",
    callback=_read_with(read_older_than),
    help="How long ago a task must have ended (90min, 12h, 30d), or before which date, in UTC.",
)
@click.option("--dry-run", is_flag=True, help="Only count them.")
@click.pass_obj
def prune(app: Application, older_than: timedelta | datetime, dry_run: bool) -> None:
    """Delete finished tasks past an age."""
    age, before = older_than, ""
    if isinstance(age, datetime):
        moment, now = age, app.admin.now()
        if moment > now:
            raise click.UsageError(
                "--older-than is in the future. To delete every finished task, give 0."
            )
        age = now - moment
        before = f" that ended before {moment.isoformat(' ')}"
    count = app.admin.count_old(age) if dry_run else app.queue.prune(age)
    verb = "Would delete" if dry_run else "Deleted"
    click.echo(f"{verb} {count} finished task{'' if count == 1 else 's'}{before}.")


@tasks.command()
@_json
@click.pass_obj
def schedules(app: Application, as_json: bool) -> None:
    """List the schedules, with their next and last runs."""
    found = app.admin.schedules()
    if as_json:
        print_json(list(map(vars, found)))
    else:
        print_schedules(found)


@tasks.command()
@click.option("--sql", is_flag=True, help="Print the statements, and run none.")
@click.pass_obj
def migrate(app: Application, sql: bool) -> None:
    """Create or upgrade the tables.

    The first use of a queue does this too, if its role may alter tables.
    """
    if sql:
        statements = [f"{each.strip()};" for each in app.admin.migration_sql()]
        click.echo("\n".join(statements) or "-- The tables are up to date.")
    elif app.admin.migrate():
        click.echo("The tables are now up to date.")
    else:
        click.echo("The tables were up to date already.")
