"""Expected errors. Each message says what happened, where, and what to do."""

import difflib
from collections.abc import Iterable


class FeatureStoreError(Exception):
    """Base of every error that is the input's fault rather than the program's."""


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


def nearest_names(wanted: str, names: Iterable[str], count: int = 5) -> str:
    """The known names most like `wanted`, for an error message."""
    by_folded = {name.casefold(): name for name in sorted(names)}
    folded = wanted.casefold()
    containing = [name for name in by_folded if folded in name]
    close = containing[:count] or difflib.get_close_matches(folded, by_folded, count, cutoff=0)
    return ", ".join(by_folded[name] for name in close) or "none"
