"""`--dry-run`: how many patches an ingest would make, from the tissue of a sample of its slides."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from joblib import cpu_count

from ..core.errors import SlideError
from ..core.freshness import Action, clash_with, levels_lacking
from ..core.recipe import Recipe
from ..store.locations import Root
from ..system.progress import progress_bar
from ..system.threads import Threads
from ..tissue.mapping import MappedSlide, map_slide
from .job_masks import masks_of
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
            with _mapped(job, root, any_recipe, threads) as mapped:
                for name in job.stored:
                    recipe = plan.sets[name].recipe
                    levels = filter(mapped.grid.has_level, _levels_to_embed(job, name))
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


@contextmanager
def _mapped(job: Job, root: Root, recipe: Recipe, threads: Threads) -> Iterator[MappedSlide]:
    with ExitStack() as held:
        masks = job.given_masks
        with suppress(SlideError):  # A store of format 1 gets its copies only once it is written to.
            masks = held.enter_context(masks_of(job, root))
        yield held.enter_context(map_slide(job.file.path, recipe, job.scale, threads, masks))


def _levels_to_embed(job: Job, feature_set: str) -> Sequence[float]:
    stored = job.stored[feature_set]
    if stored and job.action(feature_set) is Action.CHECK and stored.size_bytes == job.file.size_bytes:
        # An estimate does not read whole files, and takes one of the same size to be the same.
        job = replace(job, fingerprint=stored.fingerprint)
    action = job.action(feature_set)
    if action is Action.REFUSE:
        raise SlideError(clash_with(stored))
    if stored is None or action in (Action.MAKE, Action.CHECK):
        return job.magnifications
    return levels_lacking(stored, job.magnifications)
