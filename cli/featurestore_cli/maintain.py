"""Commands that look after a store."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

import featurestore

from .options import DEFAULT_STORE, JsonOption, SetOption, StoreOption
from .output import counted, format_bytes, print_json


def exclude(
    slides: Annotated[list[str], Argument(metavar="SLIDE", help="Slide ids.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Why, as `fs status` will show it.")] = "excluded",
    undo: Annotated[bool, Option("--undo", help="Let them back in.")] = False,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Keep slides out of training in every set, without deleting them."""
    ids = featurestore.exclude_slides(store, slides, None if undo else reason)
    if as_json:
        print_json({"included" if undo else "excluded": ids})
    else:
        print(
            f"{counted(len(ids), 'slide')} will be {'used again' if undo else 'left out'} in "
            "training and prediction."
        )


def remove(
    slides: Annotated[list[str], Argument(metavar="SLIDE", help="Slide ids.")],
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take slides out of a feature set."""
    opened = featurestore.open_store(store, feature_set)
    featurestore.remove_slides(opened, slides)
    if as_json:
        print_json({"feature_set": opened.name, "removed": slides})
    else:
        print(f"Removed {counted(len(set(slides)), 'slide')} from {opened.name}. `fs gc` frees the space.")


def verify(
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    repair: Annotated[
        bool, Option("--repair", help="Set damage aside, for the next ingest to redo.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Read every row, and report or repair damage."""
    result = (featurestore.repair if repair else featurestore.verify)(store, feature_set)
    if as_json:
        print_json(asdict(result))
    else:
        for damage in result.damage:
            print(
                f"damaged  {damage.slide or damage.table}: "
                f"{'; '.join(filter(None, (damage.problem, damage.file)))}"
            )
        advice = (
            "What could not be mended is in _damaged/, and the next ingest redoes it."
            if repair
            else "Run `fs verify --repair`."
        )
        verdict = (
            f"Found damage in {counted(len(result.damage), 'place')}. {advice}"
            if result.damage
            else "All is well."
        )
        print(f"Read {counted(result.rows, 'row')} of {counted(result.slides, 'slide')}. {verdict}")
    if result.damage and not repair:
        raise typer.Exit(1)


def gc(
    store: StoreOption = DEFAULT_STORE,
    forget_runs: Annotated[
        bool, Option("--forget-runs", help="Also drop the versions that training runs rest on.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Reclaim old versions and orphaned files. It is safe beside a running ingest."""
    result = featurestore.collect_garbage(store, forget_runs)
    if as_json:
        print_json(asdict(result))
        return
    versions, orphans = counted(result.versions, "old version"), counted(result.orphans, "orphaned file")
    print(f"Freed {format_bytes(result.freed_bytes)}: {versions} and {orphans}.")
    for name, pinned in result.pinned.items():
        print(f"Kept version {', '.join(map(str, pinned))} of {name} for training runs. See --forget-runs.")
    for name in result.busy:
        print(f"Kept the newer files of {name}, which is being written.")
