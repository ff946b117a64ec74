"""Messages are written for the shell, and reworded for Python, where a flag is a keyword."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The flags whose keyword is not simply their name.
_KEYWORDS = {
    "--set": "feature_set",
    "--patch-size": "patch_size_px",
    "--timeout": "timeout_s",
    "--format": "file_format",
    "--first-slide": "first_slide_only",
    "--shared-ids": "shares_ids=True",
    "--no-shared-ids": "shares_ids=False",
    "--unpaired": "paired=False",
    "-k": "k",
    "-o": "out",
}
_REPAIR = "`fs verify --repair`"
# A flag stands between spaces, or before punctuation. Another program's command is in backticks.
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])(--[a-z][a-z-]*[a-z]|-[ko])(?=[\s,;:)]|\.(?:\s|$)|$)")
_is_for_the_shell = ContextVar("is_for_the_shell", default=False)


@contextmanager
def for_the_shell() -> Iterator[None]:
    """Messages keep their flags in this block. So do the reasons that are stored for `fs status`."""
    token = _is_for_the_shell.set(True)
    try:
        yield
    finally:
        _is_for_the_shell.reset(token)


def worded(message: str) -> str:
    return message if _is_for_the_shell.get() else with_keywords_for_flags(message)


def with_keywords_for_flags(message: str) -> str:
    def keyword(match: re.Match[str]) -> str:
        if flag := match[1]:
            return f"`{_KEYWORDS.get(flag, flag.lstrip('-').replace('-', '_'))}`"
        return "`featurestore.repair`" if match[0] == _REPAIR else match[0]

    return _FLAG.sub(keyword, message)
