"""The `gsyncinvoke` command."""

from typing import Any

import click

from .._core.errors import Error
from .._core.text import printable_lines
from .._core.version import VERSION
from .._os.child_main import few_collections
from .options import StrictGroup
from .run import run
from .scale import scale
from .status import status
from .tasks import tasks
from .web import web


class _Command(StrictGroup):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with few_collections():
                return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable_lines(str(error))) from None


@click.group(cls=_Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="gsyncinvoke")
def main() -> None:
    """Watch and steer gsyncinvoke's worker pools and tasks."""


for _command in (status, scale, run, tasks, web):
    main.add_command(_command)
