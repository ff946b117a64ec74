"""The library's option objects as flags."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from featurestore import about

Command = Callable[..., None]

ConfigOption = Annotated[
    Path | None, Option(metavar="FILE", help="A TOML or YAML file of these options. Flags override it.")
]


def with_options(omit: Collection[str] = (), **groups: Any) -> Callable[[Command], Command]:
    """Give the command, in place of each named parameter, a flag for each field of its dataclass."""
    members = {
        name: [each for each in fields(kind) if each.name not in omit] for name, kind in groups.items()
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(config: Path | None, **given: Any) -> None:
            values = {
                name: {each.name: given.pop(each.name) for each in own} for name, own in members.items()
            }
            command(**given, **{name: kind(**values[name]) for name, kind in groups.items()})

        parameters: list[inspect.Parameter] = []
        for name, own in inspect.signature(command).parameters.items():
            parameters += (
                map(_parameter, members[name]) if name in members else [own.replace(kind=own.KEYWORD_ONLY)]
            )
        parameters.append(_keyword("config", ConfigOption, None))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def flag_of(kind: Any, name: str) -> Any:
    """One field's flag, for a command that takes no more of its dataclass."""
    return _parameter(next(each for each in fields(kind) if each.name == name)).annotation.__metadata__[0]


def _parameter(field: "Field[Any]") -> inspect.Parameter:
    own = about(field)
    default = None if field.default == () else field.default
    flags = [f"{own.flags[0]}/--no-{own.flags[0][2:]}"] if default is True else own.flags
    kind = own.kind | None if default is None else own.kind
    return _keyword(field.name, Annotated[kind, Option(*flags, metavar=own.metavar, help=own.help)], default)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
