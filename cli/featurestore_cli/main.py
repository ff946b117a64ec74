"""The command list, and how errors end."""

import sys
from typing import Annotated

import typer

from featurestore import FeatureStoreError, UsageError

from . import demo, explore, ingest, interop, maintain, query, results, train
from .process import STOPPED_STATUS, Stopping, settle_process
from .strict_command import StrictCommand

# Commands import what they need when they run, so that --help is instant.
app = typer.Typer(
    help="From whole-slide images to a queryable feature store and trained models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    ingest.ingest,
    ingest.encoders,
    query.status,
    query.query,
    explore.search,
    explore.index,
    explore.report,
    maintain.exclude,
    maintain.remove,
    maintain.verify,
    maintain.gc,
    interop.import_,
    interop.export,
    train.labels,
    train.models,
    train.train,
    results.compare,
    results.predict,
    results.heatmap,
):
    app.command(command.__name__.rstrip("_"), cls=StrictCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"wsi-featurestore {version('wsi-featurestore')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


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
    if not isinstance(error, FeatureStoreError | SystemExit):
        from featurestore import describe_exhaustion

        if exhausted := describe_exhaustion(error):
            return exhausted
    return str(error) if isinstance(error, FeatureStoreError | OSError) else None
