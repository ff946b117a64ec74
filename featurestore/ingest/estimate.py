"""`--dry-run`: how many patches an ingest would make, from the tissue of a sample of its slides."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from joblib import cpu_count

from ..errors import SlideError
from ..locations import Root
from ..progress import progress_bar
from ..recipe import Recipe
from ..threads import Threads
from .embed import map_slide
from .jobs import Job

SAMPLED_SLIDES = 24
_KEY_BYTES_PER_PATCH = 34


@dataclass(frozen=True)
class Estimate:
    """`failed` covers only the sampled slides. `free_bytes` is None for an object store."""

    slides: int
    sampled: int
    patches: int
    size_bytes: int
    free_bytes: int | None
    failed: dict[str, str]


def estimate(jobs: list[Job], recipe: Recipe, root: Root, verbose: bool) -> Estimate:
    """Jobs come largest first. The sample spans their sizes, and is scaled up by file size."""
    failed = {job.file.slide: problem for job in jobs if (problem := job.download_problem)}
    jobs = [job for job in jobs if job.file.slide not in failed]
    count, threads = min(SAMPLED_SLIDES, len(jobs)), Threads(cpu_count(), "read")
    sample = [jobs[(2 * number + 1) * len(jobs) // (2 * count)] for number in range(count)]
    patches = picture_bytes = 0
    for job in progress_bar("Sampling", count, verbose and count > 0, iterable=sample):
        try:
            with map_slide(job.file.path, recipe, job.scale, threads) as mapped:
                is_kept = job.stored and job.stored_revision and job.stored.size_bytes == job.file.size_bytes
                levels = (
                    job.levels_lacking(job.stored)
                    if job.stored and is_kept and not job.changes_scale
                    else job.magnifications
                )
                patches += sum(
                    len(mapped.mask.keys(level)) for level in levels if mapped.grid.has_level(level)
                )
                picture_bytes += len(mapped.thumbnail or b"") + len(mapped.mask.to_png())
        except SlideError as error:
            failed[job.file.slide] = str(error)
    patches = round(
        patches * sum(j.file.size_bytes for j in jobs) / max(1, sum(j.file.size_bytes for j in sample))
    )
    row_bytes = recipe.width * np.dtype(recipe.dtype).itemsize + _KEY_BYTES_PER_PATCH
    size_bytes = patches * row_bytes + picture_bytes * len(jobs) // max(1, count)
    free_bytes = None
    if isinstance(root, Path):
        free_bytes = shutil.disk_usage(
            next(folder for folder in (root, *root.parents) if folder.exists())
        ).free
    return Estimate(len(jobs), count, patches, size_bytes, free_bytes, failed)
