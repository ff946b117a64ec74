"""`--config FILE`: a command's options from TOML or YAML."""

import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from featurestore import FeatureStoreError, UsageError, nearest_names


def read_config(
    path: Path, command: str, commands: Collection[str], parameters: Sequence[Any]
) -> dict[str, Any]:
    """Defaults by parameter.

    Keys are flags without their dashes, at the top or in a section for the command.
    """
    values = _load(path)
    sections = {key: value for key, value in values.items() if key in commands and isinstance(value, Mapping)}
    given = {key: value for key, value in values.items() if key not in sections} | dict(
        sections.get(command, {})
    )
    by_key = {
        _key(name): each for each in parameters for name in (each.name, *each.opts) if each.name != "config"
    }
    defaults = {}
    for key, value in given.items():
        if (parameter := by_key.get(_key(key))) is None:
            raise UsageError(
                f"{path}: `fs {command}` has no option {key!r}. Nearest: "
                f"{nearest_names(str(key), by_key, 3)}."
            )
        if parameter.name in defaults:
            raise UsageError(f"{path} gives {key} under two names.")
        if value not in ("", "null"):
            defaults[parameter.name] = _as_typed(value, parameter)
    return defaults


def _load(path: Path) -> Mapping[str, Any]:
    import yaml

    try:
        text = path.read_text("utf-8-sig")
        # Every value stays text, as on a command line, so that a class called `no` or an id 007 is kept.
        values = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError) as error:
        raise FeatureStoreError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(values, Mapping):
        raise UsageError(f"{path} must give options by name, as in `epochs: 10`.")
    return values


def _key(name: object) -> str:
    return str(name).lstrip("-").replace("-", "_")


def _as_typed(value: Any, parameter: Any) -> str | list[str]:
    if isinstance(value, Mapping):
        value = [f"{name}={each}" for name, each in value.items()]
    texts = [str(each) for each in (value if isinstance(value, list) else [value])]
    return texts if parameter.multiple or parameter.nargs == -1 else ",".join(texts)
