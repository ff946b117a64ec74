"""Patch pixels for any set of keys, decoding each stored tile about once.

Of the magnifications that one stored level serves, the finest (up to the base) is read from the file, and
each coarser patch is its four children halved. That holds whichever levels were asked for, so a patch's
pixels depend on its key alone.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..core.errors import DamagedTileError
from ..core.grid import Keys, SlideGrid, child_keys, octaves, z_sorted
from ..system.threads import Threads, batched
from .pixels import WHITE, Image, resize
from .slide import Slide

_PATCHES_PER_TASK = 16


class Patch(NamedTuple):
    """`pixels` is None where a damaged tile touches the patch."""

    magnification: float
    u: int
    v: int
    pixels: Image | None


def read_patches(
    slide: Slide, grid: SlideGrid, wanted: Mapping[float, Keys], threads: Threads
) -> Generator[Patch, None, None]:
    """The wanted patches. Levels come interleaved, each in Z-order."""
    by_source: dict[float, dict[float, Keys]] = defaultdict(dict)
    for magnification, keys in wanted.items():
        by_source[_source_magnification(slide, grid, magnification)][magnification] = keys
    for source, family in by_source.items():
        with closing(_read_level(slide, grid, source, _source_keys(grid, source, family), threads)) as read:
            patches: Iterable[Patch] = read
            for halvings in range(octaves(min(family), source)):
                patches = _with_parents(patches, source / 2**halvings, grid.patch_size_px)
            keys_of = {level: set(map(tuple, keys.tolist())) for level, keys in family.items()}
            yield from (p for p in patches if (p.u, p.v) in keys_of.get(p.magnification, ()))


def _source_magnification(slide: Slide, grid: SlideGrid, magnification: float) -> float:
    def stored_level(level: float) -> int:
        return slide.level_for(grid.downsample(level))

    while (
        (finer := 2 * magnification) <= grid.base_magnification
        and grid.has_level(finer)
        and stored_level(finer) == stored_level(magnification)
    ):
        magnification = finer
    return magnification


def _source_keys(grid: SlideGrid, source: float, family: Mapping[float, Keys]) -> Keys:
    rows, columns = grid.shape(source)
    needed = []
    for magnification, keys in family.items():
        below = child_keys(keys, octaves(magnification, source))
        needed.append(keys if magnification == source else below[(below < (columns, rows)).all(axis=1)])
    return z_sorted(np.concatenate(needed))


def _read_level(
    slide: Slide, grid: SlideGrid, magnification: float, keys: Keys, threads: Threads
) -> Generator[Patch, None, None]:
    footprint_px = grid.footprint_px(magnification)

    def read_one(u: int, v: int) -> Image | None:
        try:
            return slide.read_cell(footprint_px, grid.patch_size_px, u, v, grid.aspect)
        except DamagedTileError:
            return None

    def read(task: list[list[int]]) -> list[Patch]:
        return [Patch(magnification, u, v, read_one(u, v)) for u, v in task]

    with closing(threads.map_ahead(read, batched(keys.tolist(), _PATCHES_PER_TASK))) as tasks:
        yield from chain.from_iterable(tasks)


def _with_parents(patches: Iterable[Patch], magnification: float, size_px: int) -> Iterator[Patch]:
    """Pass every patch on, and add the parents of those at `magnification`."""
    parent: Patch | None = None
    half = size_px // 2
    for patch in patches:
        if patch.magnification == magnification:
            if parent is None or (parent.u, parent.v) != (patch.u // 2, patch.v // 2):
                if parent is not None:
                    yield parent
                blank = np.full((size_px, size_px, 3), WHITE, np.uint8)
                parent = Patch(magnification / 2, patch.u // 2, patch.v // 2, blank)
            if patch.pixels is None:
                parent = parent._replace(pixels=None)
            elif parent.pixels is not None:
                top, left = patch.v % 2 * half, patch.u % 2 * half
                parent.pixels[top : top + half, left : left + half] = resize(patch.pixels, half, half)
        yield patch
    if parent is not None:
        yield parent
