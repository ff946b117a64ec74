"""One ingest: plan it, run it, commit as slides finish."""

import os
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..grid import DEFAULT_MAGNIFICATIONS, base_magnification, format_levels
from ..progress import describe_skipped, progress_bar
from ..publishing import IngestResult, Publisher
from ..store import Store
from ..tables import Location, default_set_name, store_folder
from ..writing import create_set, open_existing
from .discover import discover
from .embed import make_recipe
from .encoders import resolve_encoder
from .engines import EnginePlan, count_gpus, plan_engine
from .slide import ScaleOption
from .worker import Job

if TYPE_CHECKING:
    from .pool import Resources

# Beyond this, one process's reading threads would queue for the interpreter.
_CORES_PER_CPU_WORKER = 8


def ingest(
    paths: Location | Iterable[Location],
    store: Location = "fs-store",
    *,
    encoder: str = "resnet50",
    weights: Location | None = None,
    magnifications: Iterable[float] = DEFAULT_MAGNIFICATIONS,
    name: str | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    patch_size_px: int = 256,
    dtype: str = "float16",
    device: str = "auto",
    workers: int | None = None,
    verbose: bool = True,
) -> IngestResult:
    """Embed whatever the set lacks of these slides and levels. The options are those of `fs ingest`."""
    began = time.monotonic()

    def say(line: str) -> None:
        if verbose:
            print(line, file=sys.stderr)

    levels = tuple(sorted(set(map(float, magnifications))))
    base_magnification(levels)
    scale = ScaleOption(mpp, force_mpp)
    folder = store_folder(store)
    found = discover([paths] if isinstance(paths, str | os.PathLike) else paths)
    resolved = resolve_encoder(encoder, None if weights is None else Path(weights))
    recipe = make_recipe(resolved, levels, patch_size_px, dtype)
    name = name or default_set_name(resolved.name)
    existing = open_existing(folder, name, recipe)
    records = existing.records if existing else {}
    every_job = [Job(file, name, levels, scale, records.get(file.slide)) for file in found.files]
    jobs = [job for job in every_job if job.is_needed]
    result = IngestResult(str(folder), name, unchanged=[j.file.slide for j in every_job if not j.is_needed])

    size_gb = sum(job.file.size_bytes for job in jobs) / 1e9
    say(f"Slides   {len(every_job)} found, {len(jobs)} to do ({size_gb:.2f} GB)")
    for line in describe_skipped(found.skipped):
        say(line)
    say(f"Store    {folder}, set {name}")
    say(f"Encoder  {resolved.name}, {recipe.width} wide, on {patch_size_px} px patches")
    say(f"Levels   {format_levels(levels)}")
    if jobs:
        resources = _share_machine(len(jobs), count_gpus(device), workers)
        devices = f"{resources.gpus} GPU" if resources.gpus else "the CPU"
        say(f"Workers  {resources.workers} on {devices}, {resources.cores_each} cores each")
        with tempfile.TemporaryDirectory(prefix="fs-encoder-") as scratch:
            engine = plan_engine(resolved, patch_size_px, "cuda" if resources.gpus else "cpu", Path(scratch))
            _run(jobs, engine, existing or create_set(folder, name, recipe), resources, result, verbose)
    result.seconds = time.monotonic() - began
    return result


def _share_machine(job_count: int, gpus: int, workers: int | None) -> "Resources":
    from joblib import cpu_count

    from .pool import Resources

    if workers is not None and workers < 1:
        raise UsageError("--workers must be at least 1.")
    cores = cpu_count()  # Unlike Ray's count, this heeds a Slurm job's affinity mask.
    workers = min(job_count, workers or gpus or max(1, cores // _CORES_PER_CPU_WORKER))
    return Resources(workers, max(1, cores // workers), gpus)


def _run(
    jobs: list[Job],
    engine: EnginePlan,
    store: Store,
    resources: "Resources",
    result: IngestResult,
    verbose: bool,
) -> None:
    from .pool import run_jobs

    # Patch counts are unknown until a slide is opened, so file size stands for work in the time left.
    weights = {job.file.slide: max(1, job.file.size_bytes) for job in jobs}
    ended_weight = ended_slides = 0
    with (
        closing(run_jobs(jobs, engine, store, resources)) as ticks,
        Publisher(store, result) as publisher,
    ):
        first = next(ticks)  # The clock starts once the workers have.
        began = time.monotonic()
        with progress_bar("Embedding", sum(weights.values()), verbose) as bar:
            for tick in chain([first], ticks):
                for outcome in tick.outcomes:
                    publisher.add(outcome.update, outcome.embedded_patches)
                    ended_slides += 1
                    ended_weight += weights[outcome.job.file.slide]
                patches = result.patches + sum(done for done, _ in tick.under_way.values())
                rate = patches / max(time.monotonic() - began, 1)
                counts = f"{ended_slides}/{len(jobs)} slides, {patches:,} patches, {rate:,.0f} patches/s"
                bar.set_postfix_str(counts, refresh=False)
                partial = sum(weights[s] * done // total for s, (done, total) in tick.under_way.items())
                bar.update(ended_weight + partial - bar.n)
                publisher.commit_if_due()
