"""Commands that refuse an option given twice and read `--config`, in a help that is grouped by stage."""

from collections import Counter
from collections.abc import Mapping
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
            args = [*_options_left_standing(ctx.default_map, values), *args]
            # The file was named on the command line, and so beats the environment.
            for each in self.params:
                if each.name in ctx.default_map:
                    each.envvar = None
        return super().parse_args(ctx, args)


def _options_left_standing(in_file: Mapping[str, Any], typed: Mapping[str, Any]) -> list[str]:
    """A typed `-O NAME=VALUE` replaces only the file's value of that name."""

    def name_of(pair: str) -> str:
        return pair.partition("=")[0].replace("-", "_")

    if not isinstance(pairs := typed.get("options"), list):
        return []
    replaced = set(map(name_of, pairs))
    return [f"--option={pair}" for pair in in_file.get("options", ()) if name_of(pair) not in replaced]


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
