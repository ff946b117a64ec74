"""Printing results."""

import json
from collections.abc import Iterable, Sequence


def format_table(
    rows: Iterable[Sequence[object]], headers: Sequence[str] = (), markdown: bool = False
) -> str:
    from tabulate import tabulate

    style = "github" if markdown else "simple" if headers else "plain"
    return tabulate(list(rows), headers, tablefmt=style, disable_numparse=True)


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    print(format_table(rows, headers))


def print_rows(rows: Sequence[Sequence[object]], headers: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json([dict(zip(headers, row, strict=True)) for row in rows])
    else:
        print_table(
            ([("no", "yes")[cell] if isinstance(cell, bool) else cell for cell in row] for row in rows),
            headers,
        )


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str, allow_nan=False))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_bytes(count: int) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(count, "B"))
