"""Printing tasks, as text and as JSON."""

import re
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from ..._core.text import printable, printable_lines
from ..output import cells, make_console, make_table

if TYPE_CHECKING:
    from ...tasks import ItemFailure, TaskInfo
    from ...tasks._db.reports import ScheduleInfo


def print_json(value: object) -> None:
    click.echo(_json(value, indent=2))


def print_tasks(found: "list[TaskInfo]") -> None:
    table = make_table(">id", "name", "owner", "status", ">total", ">success", ">fail", "created")
    for info in found:
        counts = info.total, info.success, info.fail
        table.add_row(
            *cells(info.id, info.name, info.owner, info.status, *counts, as_text(info.created_at))
        )
    make_console().print(table if found else "No tasks.")


def print_task(fields: dict[str, Any], failures: "list[ItemFailure]") -> None:
    console = make_console()
    fields = {**fields, "progress": fields["progress"] and "{} of {}".format(*fields["progress"])}
    # Of the tracebacks that differ only in their messages, the first.
    tracebacks: dict[tuple[str, ...], str] = {}
    for text in filter(None, [fields.pop("traceback"), *(each.traceback for each in failures)]):
        tracebacks.setdefault(tuple(re.findall(r'^[ |]+File ".*', text, re.MULTILINE)), text)
    for name, value in fields.items():
        is_json = name in ("params", "result") and value is not None
        text = _json(value, ensure_ascii=False) if is_json else as_text(value)
        lines = printable_lines(text) if name == "memo" else printable(text)
        console.print(f"{name:12} {lines}".replace("\n", "\n" + " " * 13).rstrip(), soft_wrap=True)
    if failures:
        table = make_table("failed item", "in doubt", "error")
        for each in failures:
            item = _json(each.item, ensure_ascii=False)
            table.add_row(*cells(item, "yes" if each.in_doubt else "no", each.error))
        console.print()
        console.print(table)
    for text in tracebacks.values():
        console.print(f"\n{printable_lines(text.rstrip())}", soft_wrap=True)


def print_schedules(found: "list[ScheduleInfo]") -> None:
    table = make_table("name", "task", "cron", "zone", "next run", "last run", ">id", "status")
    for each in found:
        status = each.last_status or ""
        status += ", with failures" if status == "done" and each.last_fail else ""
        status += f", ticks skipped: {each.skipped}" if each.skipped else ""
        next_run = f"missed {as_text(each.missed_at)}" if each.missed_at else each.next_run
        times = next_run, each.last_run, each.last_task_id
        table.add_row(
            *cells(each.name, each.task, each.cron, each.tz, *map(as_text, times), status)
        )
    make_console().print(table if found else "No schedules.")


def as_text(value: object) -> str:
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%SZ")
    if isinstance(value, list | tuple):
        return ", ".join(value)
    return "" if value is None else str(value)


def _json(value: object, **options: Any) -> str:
    # Imported late, so that the other commands work without SQLAlchemy.
    from ...tasks._values import display_json

    return display_json(value, **options)
