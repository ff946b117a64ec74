"""The whole story on made-up slides."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

_SLIDES = 4


def demo(folder: Annotated[Path, Argument(help="Where to put everything.")] = Path("fs-demo")) -> None:
    """Draw a few slides, ingest them and query the store."""
    from featurestore.ingest import draw_tissue, write_slide

    for number in range(_SLIDES):
        path = folder / "slides" / f"demo-{number:02}.svs"
        if not path.exists():
            write_slide(path, draw_tissue(3072, 2304, seed=number, foci=2 * (number % 2)))
    store = ["--store", str(folder / "store")]
    _show("ingest", str(folder / "slides"), *store)
    _show("status", *store)
    _show("query", "demo-01", "--magnification", "10", *store)


def _show(*arguments: str) -> None:
    from .main import app

    print(f"\n$ fs {shlex.join(arguments)}", flush=True)
    if exit_status := app(arguments, standalone_mode=False):
        raise SystemExit(exit_status)
