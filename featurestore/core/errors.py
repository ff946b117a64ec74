"""Expected errors. Each message says what happened, where, and what to do."""

import difflib
import re
from collections.abc import Iterable

from .wording import worded


class FeatureStoreError(Exception):
    """Base of every error that is the input's fault rather than the program's."""

    def __str__(self) -> str:
        return worded(super().__str__())


class UsageError(FeatureStoreError, ValueError):
    """An argument that can never be right."""


class NotFoundError(FeatureStoreError, LookupError):
    """A store, set, slide, level or patch that does not exist."""


class SlideError(FeatureStoreError):
    """One slide cannot be processed; the others can."""


class DamagedTileError(SlideError):
    """Some of a slide's pixels cannot be decoded; the rest may be."""


class StoreWriteError(FeatureStoreError):
    """The store cannot be written, which is no slide's fault."""


class FileWriteError(FeatureStoreError, OSError):
    """A file outside the store cannot be written."""


class StoreReadError(FeatureStoreError):
    """An open snapshot's files cannot be read: they are damaged, or have been cleaned up since."""


def nearest_names(wanted: str, names: Iterable[str], count: int = 5) -> str:
    """The known names most like `wanted`, for an error message."""
    by_folded = {name.casefold(): name for name in sorted(names)}
    folded = wanted.casefold()
    containing = [name for name in by_folded if folded in name]
    close = containing[:count] or difflib.get_close_matches(folded, by_folded, count, cutoff=0)
    return ", ".join(by_folded[name] for name in close) or "none"


def brief(error: BaseException) -> str:
    """A library's message without its debugging tail, or the key id that an S3 server may echo."""
    text = re.split(r"\n\s*Debug source|, /\S+\.rs:\d+|<\?xml|<Error>", str(error))[0]
    return " ".join(text.split()).rstrip(".: ")
