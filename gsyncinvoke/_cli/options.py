"""What the commands' options have in common."""

import click

NO_POOL = (
    "No pool is running for this user. Start gunicorn with -c python:gsyncinvoke.conf, or run "
    "this as the server's user."
)

temp_dir_option = click.option(
    "--temp-dir",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Look only at servers whose temp_dir this is.",
)


class StrictGroup(click.Group):
    """A group whose commands refuse a repeated option. click would keep only its last value."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            inner = click.Context(command, ctx, name, **command.context_settings)
            _, _, given = command.make_parser(inner).parse_args(list(rest))
            for option in given:
                takes_one = isinstance(option, click.Option) and not (
                    option.multiple or option.is_flag
                )
                if takes_one and given.count(option) > 1:
                    raise click.UsageError(
                        f"{option.opts[-1]} takes one value, and was given "
                        f"{given.count(option)} times. Give it once.",
                        inner,
                    )
        return name, command, rest
