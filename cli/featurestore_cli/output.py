"""Printing results."""

import json
from collections.abc import Iterable, Sequence


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    from tabulate import tabulate

    print(tabulate(list(rows), headers, tablefmt="simple" if headers else "plain", disable_numparse=True))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str, allow_nan=False))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
