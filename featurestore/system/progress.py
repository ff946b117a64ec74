"""Telling the user how long work is going."""

import logging
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..core.wording import worded

LOGGER = logging.getLogger("featurestore")
_WARNINGS = ("Left out", "Skipped", "Note", "Overlap", "Splits", "Node")
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}"


def progress_bar(description: str, total: float, shown: bool = True, **options: Any) -> "tqdm[Any]":
    """A bar on stderr, redrawn rarely when that is a log file rather than a terminal."""
    return tqdm(
        desc=description,
        total=total,
        disable=not shown,
        bar_format=_BAR_FORMAT,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        miniters=0,
        smoothing=0,
        **options,
    )


def say(*lines: str, verbose: bool = True) -> None:
    """Log what a command has understood. Whatever was left out or needs a look is a warning."""
    for line in lines if verbose else ():
        LOGGER.log(logging.WARNING if line.startswith(_WARNINGS) else logging.INFO, "%s", worded(line))


def describe_skipped(skipped: dict[str, list[Path]]) -> list[str]:
    return [f"Skipped  {len(paths)} ({reason}), such as {paths[0]}" for reason, paths in skipped.items()]
