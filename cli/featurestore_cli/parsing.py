"""Commands that refuse an option given twice and read `--config`, in a help that is grouped by stage."""

from collections import Counter
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperGroup

from featurestore import UsageError


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_plain_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not option.multiple and not is_plain_flag:
                raise UsageError(f"{option.opts[0]} takes one value, and was given {count} times.")
        if isinstance(path := values.get("config"), str):
            from .config import read_config

            ctx.default_map = read_config(
                Path(path), self.name or "", ctx.parent.command.commands, self.params
            )
            # The file was named on the command line, and so beats the environment.
            for each in self.params:
                if each.name in ctx.default_map:
                    each.envvar = None
        return super().parse_args(ctx, args)


class StagedGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        stages: dict[str, list[tuple[str, str]]] = {}
        width = max(map(len, self.commands))
        for name, command in self.commands.items():
            stage = str(getattr(command, "rich_help_panel", ""))
            stages.setdefault(stage, []).append(
                (name.ljust(width), command.get_short_help_str(formatter.width))
            )
        for stage, rows in stages.items():
            with formatter.section(stage):
                formatter.write_dl(rows)
