"""The whole story on made-up slides."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import featurestore

_SLIDES, _QUICK_SLIDES = 24, 4


def demo(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to put everything.")] = Path("fs-demo"),
    quick: Annotated[bool, Option("--quick", help="Only ingest four slides and query them.")] = False,
) -> None:
    """Try everything on made-up slides."""
    if folder.is_dir() and any(folder.iterdir()) and not _is_a_demo(folder):
        raise featurestore.FeatureStoreError(
            f"{folder} holds other files. Give the demo a folder of its own."
        )
    _draw_cohort(folder, _QUICK_SLIDES if quick else _SLIDES)
    store = ["--store", str(folder / "store")]
    _show("ingest", str(folder / "slides"), *store)
    _show("status", *store)
    _show("query", "demo-01", "--magnification", "10", *store)
    if quick:
        return
    query = ["demo-01", "--at", "20,7,5", "--exclude", "slide", "-k", "5"]
    _show("search", *query, "-o", str(folder / "hits.png"), *store)
    _show("report", "-o", str(folder / "report"), *store)
    labels, runs = ["--labels", str(folder / "labels.csv"), "--target", "diagnosis"], folder / "runs"
    schedule = ["--folds", "3", "--epochs", "8", "--lr", "1e-4", "--batch-size", "2"]
    options = ["-O", "top_k=4", "-O", "group_size=2"]
    _show("train", "paths", "ht-mil", *labels, *schedule, *options, "--out", str(runs), *store)
    for model in ("paths", "ht-mil"):
        _show("heatmap", str(runs / model), "demo-01", *store)
    _show("report", str(runs), "-o", str(folder / "report-runs"), *store)


def _is_a_demo(folder: Path) -> bool:
    """With only the demo's slides, and its labels as it wrote them."""
    slides, labels = list(folder.glob("slides/*")), folder / "labels.csv"
    has_own_labels = not labels.exists() or labels.read_bytes() in map(_labels, (_SLIDES, _QUICK_SLIDES))
    has_own_slides = all(slide.name.lstrip(".").startswith("demo-") for slide in slides)
    return (folder / "slides").is_dir() and has_own_slides and has_own_labels


def _labels(count: int) -> bytes:
    rows = [f"demo-{number:02},{'tumour' if number % 2 else 'normal'}\n" for number in range(count)]
    return "".join(["slide,diagnosis\n", *rows]).encode()


def _draw_cohort(folder: Path, count: int) -> None:
    from featurestore import draw_tissue, write_slide

    for number in featurestore.progress_bar("Drawing slides", count, iterable=range(count)):
        path = folder / "slides" / f"demo-{number:02}.svs"
        if not path.exists():
            with featurestore.written_whole(path) as partial:
                write_slide(partial, draw_tissue(3072, 2304, seed=number, foci=2 * (number % 2)))
    (folder / "labels.csv").write_bytes(_labels(count))


def _show(*arguments: str) -> None:
    from .main import app

    print(f"\n$ fs {shlex.join(arguments)}", flush=True)
    if exit_status := app(arguments, standalone_mode=False):
        raise SystemExit(exit_status)
