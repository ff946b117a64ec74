"""The command list, and how errors end."""

import io
import signal
import sys
from typing import Annotated

import typer

from featurestore import FeatureStoreError, UsageError

from . import demo, explore, ingest, interop, maintain, query, results, train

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
    app.command(command.__name__.rstrip("_"))(command)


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
    # A scheduler's request to stop is handled like Ctrl-C: finished work is saved and workers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal has no ×.
    try:
        app()
    except (FeatureStoreError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
