"""Importing the code that a user names. Two folders may each hold a `model.py`, and helpers of one name."""

import importlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

# The modules of each folder that is not now the one in use.
_set_aside: dict[Path, dict[str, ModuleType]] = {}


def load_named(import_path: str) -> tuple[Any, Path]:
    """What `FILE.py:NAME` or `package.module:NAME` names, and the folder that it was sought in."""
    where, _, name = import_path.rpartition(":")
    is_file = where.endswith(".py")
    folder, module = (Path(where).resolve().parent, Path(where).stem) if is_file else (Path.cwd(), where)
    if is_file and not Path(where).is_file():
        raise FileNotFoundError(f"{where} does not exist")
    import_from(folder)
    if is_file and _folder_of(module, loaded := importlib.import_module(module)) != folder:
        raise ImportError(f"the name {module} is taken by {loaded!r}; rename {where}")
    return pkgutil.resolve_name(f"{module}:{name}"), folder


def import_from(folder: Path) -> None:
    """Make `import` find this folder's modules rather than those of the same name from an earlier one."""
    own = {path.stem for path in folder.iterdir()} if folder.is_dir() else set()
    loaded = {name: each for name, each in list(sys.modules.items()) if name.partition(".")[0] in own}
    for name, other in [(name, _folder_of(name, module)) for name, module in loaded.items()]:
        if other in _set_aside:
            _set_aside[other][name] = sys.modules.pop(name)
    sys.modules.update(_set_aside.pop(folder, {}))
    _set_aside[folder] = {}
    sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
    importlib.invalidate_caches()


def _folder_of(name: str, module: ModuleType) -> Path | None:
    """The entry of the search path under which the module was found."""
    # A package has a path, even without an `__init__.py`.
    place = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    above = Path(place).parents if place else ()
    return above[name.count(".")] if name.count(".") < len(above) else None
