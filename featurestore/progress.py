"""The one progress bar."""

import sys
from typing import Any, NoReturn

from tqdm import tqdm

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}"


def progress_bar(description: str, total: float, shown: bool = True, **options: Any) -> "tqdm[NoReturn]":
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
