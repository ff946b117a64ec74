"""The command list, and how errors end."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Annotated

import typer

from featurestore import FeatureStoreError, UsageError, __version__, for_the_shell

from . import demo, explore, ingest, interop, maintain, query, results, train
from .parsing import StagedGroup, StrictCommand
from .process import STOPPED_STATUS, Stopping, settle_process

# Commands import what they need when they run, so that --help is instant.
app = typer.Typer(
    help="From whole-slide images to a queryable feature store and trained models.",
    cls=StagedGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_STAGES: dict[str, list[Callable[..., None]]] = {
    "Start here": [demo.demo],
    "From slides to features": [ingest.ingest, ingest.encoders, interop.import_],
    "Look at the features": [query.status, explore.report, query.query, explore.search, interop.export],
    "Train": [train.labels, train.models, train.train],
    "Use a trained model": [results.compare, results.predict, results.heatmap],
    "Look after the store": [maintain.exclude, maintain.remove, explore.index, maintain.verify, maintain.gc],
}
for stage, commands in _STAGES.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), cls=StrictCommand, rich_help_panel=stage)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wsi-featurestore {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@for_the_shell()
def main() -> None:
    settle_process()
    stopping = Stopping()
    try:
        app()
    except BaseException as error:
        # Lance and Arrow turn an interruption inside them into errors of their own.
        if stopping.is_asked:
            sys.exit(STOPPED_STATUS)
        if (message := describe_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def describe_error(error: BaseException) -> str | None:
    """None for one that is the program's own fault, and so should show its traceback."""
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("featurestore"):
        missing = f"This needs {error.name.partition('.')[0]}, which is not installed."
        if find_spec("ray"):  # The full package is here, so a user's own code asked for it.
            return missing
        return f"{missing} Install the full package, with `pip install .` in a clone of wsi-featurestore."
    if not isinstance(error, FeatureStoreError | SystemExit):
        from featurestore import describe_exhaustion

        if exhausted := describe_exhaustion(error):
            return exhausted
    return str(error) if isinstance(error, FeatureStoreError | OSError) else None
