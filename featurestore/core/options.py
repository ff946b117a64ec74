"""Options as dataclasses. Each is written once, and gives a keyword, a flag and a key of a config file.

This file and those that declare options import nothing heavy, so that `fs --help` is instant.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields
from functools import wraps
from typing import Any, TypeVar

from .errors import UsageError, nearest_names
from .wording import with_keywords_for_flags

Result = TypeVar("Result")


@dataclass(frozen=True)
class About:
    """`kind` is the type that the shell gives. The first of `flags` is the usual one."""

    help: str
    kind: Any
    metavar: str | None
    flags: tuple[str, ...]


def option(default: Any, help: str, kind: Any = None, metavar: str | None = None, flags: str = "") -> Any:
    """A field. By default its type is that of its default, and its flag is its name."""
    about = About(help, kind or (str if default is None else type(default)), metavar, tuple(flags.split()))
    return field(default=default, metadata={"about": about})


def about(each: "Field[Any]") -> About:
    found: About = each.metadata["about"]
    flags = found.flags or (f"--{each.name.replace('_', '-')}",)
    return About(found.help, found.kind, found.metavar, flags)


def as_numbers(value: Any, flag: str, example: str, count: int | None = None) -> list[float]:
    """From a number, several, or text with commas. A magnification may end in x."""
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    try:
        numbers = [float(str(part).strip().rstrip("xX×")) for part in parts]
    except ValueError:
        numbers = []
    if not numbers or count not in (None, len(numbers)):
        raise UsageError(f"{flag} takes numbers as in {example}, not {value!r}.")
    return numbers


def with_keywords(**groups: Any) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Let a function take the fields of each of these parameters as keywords, and show them in its help.

    The function gets one object a group. A caller may also give the object, and change it with keywords.
    """
    owners = {each.name: name for name, kind in groups.items() for each in fields(kind)}
    spellings = {
        flag.partition("/")[0].lstrip("-").replace("-", "_"): each.name
        for kind in groups.values()
        for each in fields(kind)
        for flag in about(each).flags[:1]
    }

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        own = inspect.signature(function)

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Result:
            changes: dict[str, dict[str, Any]] = {name: {} for name in groups}
            for key in keywords.keys() - own.parameters.keys():
                if (name := key if key in owners else spellings.get(key)) is None:
                    nearest = nearest_names(key, [*owners, *(own.parameters.keys() - groups.keys())], 3)
                    raise UsageError(f"{function.__name__}() has no option {key!r}. Nearest: {nearest}.")
                changes[owners[name]][name] = keywords.pop(key)
            given = own.bind_partial(*arguments, **keywords).arguments
            for name, kind in groups.items():
                given[name] = kind(**(vars(given[name]) if given.get(name) else {}) | changes[name])
            return function(**given)

        every = [each for kind in groups.values() for each in fields(kind)]
        kept = [
            each.replace(default=None) if name in groups else each
            for name, each in own.parameters.items()
            if name not in groups or each.kind != each.KEYWORD_ONLY
        ]
        added = [
            inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
            for each in every
        ]
        call.__signature__ = own.replace(parameters=kept + added)  # type: ignore[attr-defined]
        lines = [
            textwrap.fill(
                f"- `{each.name}`: {with_keywords_for_flags(about(each).help)}", 105, subsequent_indent="  "
            )
            for each in every
        ]
        call.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", "", *lines])
        return call

    return decorate
