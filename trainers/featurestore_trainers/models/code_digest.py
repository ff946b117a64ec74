"""Telling whether a user's class was edited, so that its old run is not taken for the new model's."""

import dis
import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


def code_digest(model: type) -> str:
    """Covers the class, and the functions, classes and plain constants of its module that it names.

    It reads bytecode, since a class from a notebook has no source file. Comments do not count.
    """
    return hashlib.sha256(repr(list(_parts(model, model.__module__, set()))).encode()).hexdigest()[:16]


def _parts(thing: Any, module: str, seen: set[int]) -> Iterator[object]:
    if isinstance(thing, bool | int | float | str):
        yield thing
    elif isinstance(thing, tuple | list):
        for each in thing:
            yield from _parts(each, module, seen)
    elif isinstance(thing, staticmethod | classmethod):
        yield from _parts(thing.__func__, module, seen)
    elif id(thing) in seen or getattr(thing, "__module__", None) != module:
        return
    elif inspect.isclass(thing):
        seen.add(id(thing))
        members = [v for name, v in vars(thing).items() if callable(v) or not name.startswith("__")]
        yield from _parts([*thing.__bases__, *members], module, seen)
    elif inspect.isfunction(thing):
        seen.add(id(thing))
        function = inspect.unwrap(thing)
        yield from _parts(function.__defaults__, module, seen)
        for code in _with_inner(function.__code__):
            yield code.co_code, code.co_names
            read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
            yield from _parts(
                [code.co_consts, [function.__globals__.get(name) for name in read]], module, seen
            )


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
