"""`tasks` and its verbs."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from ..._core.text import printable, printable_lines
from ..application import app_option
from ..options import StrictGroup
from ..output import cells, make_console, make_table
from .foreground import run, task_id, watch, work
from .queues import Application, database_errors
from .times import parse_age

if TYPE_CHECKING:
    from ...tasks import TaskInfo

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(cls=StrictGroup)
@app_option
@click.pass_context
def tasks(context: click.Context, apps: tuple[str, ...]) -> None:
    """Submit, watch and steer tasks.

    \b
    Example:
      gsyncinvoke tasks -A drivers submit SendCoupon --params '{"coupon": 7}'
      gsyncinvoke tasks -A drivers watch 1
    """
    context.obj = Application(apps)
    context.with_resource(database_errors())


for _command in (run, watch, work):
    tasks.add_command(_command)


def _parse_params(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"""not JSON ({error}). Write it as '{{"days": 30}}'.""") from None


@tasks.command()
@click.argument("name")
@click.option("--params", metavar="JSON", callback=_parse_params, help="The task's parameters.")
@click.option("--owner", help="Whose task it is.")
@click.option("--key", help="While a task with this key is unfinished, print its id instead.")
@click.option("--priority", default=0, help="A higher one starts sooner.")
@click.pass_obj
def submit(app: Application, /, name: str, params: Any, **options: Any) -> None:
    """Store a task, and print its id."""
    click.echo(app.queue.submit(name, params, **options))


@tasks.command("list")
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
def list_tasks(app: Application, /, as_json: bool, status: tuple[str, ...], **wanted: Any) -> None:
    """List tasks, the newest first."""
    found = app.admin.search([part for each in status for part in each.split(",")], **wanted)
    if as_json:
        click.echo(json.dumps([_as_dict(info) for info in found], indent=2))
        return
    table = make_table(">id", "name", "owner", "status", ">total", ">success", ">fail", "created")
    for info in found:
        counts = info.total, info.success, info.fail
        table.add_row(
            *cells(info.id, info.name, info.owner, info.status, *counts, _time(info.created_at))
        )
    make_console().print(table if found else "No tasks.")


@tasks.command()
@task_id
@click.option("--offset", default=0, help="Skip this many failed items.")
@click.option(
    "--limit", default=100, show_default=True, help="Show at most this many failed items."
)
@_json
@click.pass_obj
def show(app: Application, task_id: int, offset: int, limit: int, as_json: bool) -> None:
    """Show a task and its failed items."""
    info = app.queue.get(task_id)
    failures = app.queue.failures(task_id, offset=offset, limit=limit)
    if as_json:
        click.echo(
            json.dumps({**_as_dict(info), "failures": list(map(asdict, failures))}, indent=2)
        )
        return
    console = make_console()
    for name, value in {**vars(info), "params": _json_text(info.params)}.items():
        text = _time(value) if isinstance(value, datetime) else "" if value is None else str(value)
        lines = printable_lines(text) if name == "memo" else printable(text)
        console.print(f"{name:12} {lines}".replace("\n", "\n" + " " * 13).rstrip(), soft_wrap=True)
    if failures:
        table = make_table("failed item", "in doubt", "error")
        for each in failures:
            table.add_row(
                *cells(_json_text(each.item), "yes" if each.in_doubt else "no", each.error)
            )
        console.print()
        console.print(table)
    if (more := info.fail - offset - len(failures)) > 0:
        console.print(f"{more} more failed; see them with --offset {offset + len(failures)}.")


def _add_change(verb: str, text: str) -> None:
    @tasks.command(verb, help=text)
    @task_id
    @click.pass_obj
    def change(app: Application, task_id: int) -> None:
        changed = getattr(app.queue, verb)(task_id)
        status = app.queue.get(task_id).status
        if not changed:
            raise click.ClickException(f"Cannot {verb} task {task_id}: it is {status}.")
        click.echo(f"Task {task_id} is {status}.")


_add_change("pause", "Start no more of a task's items.")
_add_change("resume", "Continue a paused task.")
_add_change("cancel", "End a task permanently.")


@tasks.command()
@task_id
@click.option("--in-doubt", is_flag=True, help="Also the items that may have had their effect.")
@click.pass_obj
def retry(app: Application, task_id: int, in_doubt: bool) -> None:
    """Run a task's failed items again."""
    count = app.queue.retry(task_id, in_doubt=in_doubt)
    info = app.queue.get(task_id)
    click.echo(f"Task {task_id} is {info.status}; failed items to run again: {count}.")
    if not in_doubt and any(each.in_doubt for each in app.queue.failures(task_id, limit=1)):
        click.echo("Items in doubt are left out. --in-doubt runs them too.")


def _parse_age(_: click.Context, __: click.Parameter, text: str) -> float:
    if (age := parse_age(text)) is None:
        raise click.BadParameter(
            f"{text!r} is not an age. Give a number and a unit: 90min, 12h, 30d."
        )
    return age.total_seconds()


@tasks.command()
@click.option(
    "--older-than",
    default="30d",
    show_default=True,
    metavar="AGE",
    callback=_parse_age,
    help="How long ago a task must have ended: 90min, 12h, 30d.",
)
@click.option("--dry-run", is_flag=True, help="Only count them.")
@click.pass_obj
def prune(app: Application, older_than: float, dry_run: bool) -> None:
    """Delete finished tasks past an age."""
    count = app.admin.prune(older_than, dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    click.echo(f"{verb} {count} finished task{'' if count == 1 else 's'}.")


def _as_dict(info: "TaskInfo") -> dict[str, Any]:
    fields = vars(info).items()
    return {name: v.isoformat() if isinstance(v, datetime) else v for name, v in fields}


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%SZ")
