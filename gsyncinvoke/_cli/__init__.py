"""The `gsyncinvoke` command."""

from typing import Any

import click

from .._shared.errors import Error
from .._shared.text import printable_lines
from .._shared.version import VERSION
from .run import run
from .status import scale, status
from .tasks import tasks


class _Command(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable_lines(str(error))) from None


@click.group(cls=_Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="gsyncinvoke")
def main() -> None:
    """Watch and steer gsyncinvoke's worker pools and tasks."""


for _command in (status, scale, run, tasks):
    main.add_command(_command)
