"""A command that refuses an option given twice, where the last would silently win."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from featurestore import UsageError


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_plain_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not option.multiple and not is_plain_flag:
                raise UsageError(f"{option.opts[0]} takes one value, and was given {count} times.")
        return super().parse_args(ctx, args)
