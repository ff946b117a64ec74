"""Writes docs/api.md from the public signatures and docstrings: `python infra/api_reference.py`."""

import dataclasses
import importlib
import inspect
import textwrap
from functools import cached_property
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
INTRODUCTION = """# API reference

`python infra/api_reference.py` makes this page from the code's signatures and docstrings, so edit
those and not this. For examples, see [Python and notebooks](python.md) and [query](query.md)."""

# Each section has its title, the module to import from, and its names.
SECTIONS = [
    ("Reading", "featurestore", "open_store list_sets Store Bag Children Lookup"),
    ("Ingest", "featurestore.ingest", "ingest CustomEncoder"),
    ("Import and export", "featurestore.interop", "import_features export_features"),
    ("The cohort report", "featurestore.reports", "report_cohort"),
    (
        "Looking after a store",
        "featurestore",
        "IngestResult exclude_slides remove_slides build_index verify repair collect_garbage",
    ),
    (
        "Training and prediction",
        "featurestore_trainers",
        "train Run open_model predict Predictions compare Standing slide_attention report_runs",
    ),
    (
        "Parts for your own loop",
        "featurestore_trainers",
        "read_labels match_cohort make_folds BagDataset PyramidDataset Bags Pyramid Segments group_patches",
    ),
    ("Models and tasks", "featurestore_trainers", "Model Output Attention Task"),
    ("Errors", "featurestore", "FeatureStoreError UsageError NotFoundError SlideError StoreReadError"),
]


def render():
    parts = [INTRODUCTION]
    for title, module, names in SECTIONS:
        parts += [f"## {title}", f"Import these from `{module}`."]
        for name in names.split():
            parts += describe(name, getattr(importlib.import_module(module), name))
    return "\n\n".join(part for part in parts if part) + "\n"


def describe(name, value):
    parts = [f"### {name}"]
    is_class = inspect.isclass(value)
    # A store is opened with `open_store`, and an error has no parameters of its own.
    if not (is_class and (name == "Store" or issubclass(value, Exception))):
        call = textwrap.fill(name + parameters(value), 110, subsequent_indent="    ", break_on_hyphens=False)
        parts.append(f"```\n{call}\n```")
    return [*parts, docstring(value), "\n".join(members(value)) if is_class else ""]


def docstring(value):
    """Its own, without what Python inherits or makes up for a dataclass."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(") else text


def parameters(function):
    """The names and defaults. Types are left to `help`, since their spelling varies with the libraries."""
    plain = []
    for each in inspect.signature(function).parameters.values():
        is_literal = isinstance(each.default, str | int | float | tuple | None) or each.default is each.empty
        plain.append(each.replace(annotation=each.empty, default=each.default if is_literal else ...))
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def members(kind):
    """A line for each public method and property that has a docstring."""
    found = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("featurestore"):
            found |= {name: member for name, member in vars(owner).items() if not name.startswith("_")}
    for name, member in found.items():
        if isinstance(member, property | cached_property):
            call = name
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            # Binding drops the first parameter, whatever its name.
            call = name + parameters(member.__get__(object(), kind))
        else:
            continue
        if text := " ".join((member.__doc__ or "").split()):
            yield f"- `{call}`: {text}"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
