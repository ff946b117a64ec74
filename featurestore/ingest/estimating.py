"""`--dry-run`: how many patches an ingest would make, from the tissue of a sample of its slides."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from joblib import cpu_count

from ..core.errors import SlideError
from ..core.schema import SlideRecord
from ..system.progress import progress_bar
from ..system.threads import Threads
from ..tissue.mapping import map_slide
from .jobs import Job
from .planning import IngestPlan

SAMPLED_SLIDES = 24
_KEY_BYTES_PER_PATCH = 42


@dataclass(frozen=True)
class Estimate:
    """`failed` covers only the sampled slides. `free_bytes` is None for an object store."""

    slides: int
    sampled: int
    patches: int
    size_bytes: int
    free_bytes: int | None
    failed: dict[str, str]


def estimate(plan: IngestPlan) -> Estimate:
    """Nothing is written. Jobs come largest first; the sample spans their sizes, and is scaled up by them."""
    failed = {job.file.slide: problem for job in plan.jobs if (problem := job.download_problem)}
    jobs, root = [job for job in plan.jobs if job.file.slide not in failed], plan.root
    count, threads = min(SAMPLED_SLIDES, len(jobs)), Threads(cpu_count(), "read")
    sample = [jobs[(2 * number + 1) * len(jobs) // (2 * count)] for number in range(count)]
    any_recipe = next(iter(plan.sets.values())).recipe
    patches = row_bytes = picture_bytes = 0
    for job in progress_bar("Sampling", count, plan.verbose and count > 0, iterable=sample):
        try:
            with map_slide(job.file.path, any_recipe, job.scale, threads, job.masks) as mapped:
                for name, stored in job.stored.items():
                    recipe = plan.sets[name].recipe
                    levels = filter(mapped.grid.has_level, _levels_to_embed(job, stored))
                    patches += (own := sum(len(mapped.mask.keys(level)) for level in levels))
                    vector_bytes = (1 + recipe.views) * recipe.width * np.dtype(recipe.dtype).itemsize
                    row_bytes += own * (vector_bytes + _KEY_BYTES_PER_PATCH)
                    picture_bytes += len(mapped.thumbnail or b"") + len(mapped.mask.png)
        except SlideError as error:
            failed[job.file.slide] = str(error)
    factor = sum(job.file.size_bytes for job in jobs) / max(1, sum(job.file.size_bytes for job in sample))
    size_bytes = round(row_bytes * factor + picture_bytes * len(jobs) / max(1, count))
    free_bytes = None
    if isinstance(root, Path):
        free_bytes = shutil.disk_usage(next(filter(Path.exists, (root, *root.parents)))).free
    return Estimate(len(jobs), count, round(patches * factor), size_bytes, free_bytes, failed)


def _levels_to_embed(job: Job, stored: SlideRecord | None) -> Sequence[float]:
    if (
        stored
        and stored.status == "done"
        and stored.size_bytes == job.file.size_bytes
        and not job.changes_grid(stored)
    ):
        return job.levels_lacking(stored)
    return job.magnifications
