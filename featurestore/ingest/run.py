"""One ingest: plan it, run it, commit as slides finish."""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import UsageError
from ..grid import DEFAULT_MAGNIFICATIONS, base_magnification, format_levels
from ..locations import Location, Root, store_root
from ..progress import describe_skipped, progress_bar
from ..publishing import IngestResult, Publisher
from ..recipe import Recipe
from ..repairing import recover_emptied_manifests
from ..tables import check_set_name, default_set_name
from ..writing import create_set, open_existing
from .discover import discover
from .embed import make_recipe
from .encoders import ResolvedEncoder, resolve_encoder
from .engines import EnginePlan, count_gpus, plan_engine
from .estimate import Estimate, estimate
from .jobs import Job, in_shard, missing_files
from .manifest import read_manifest
from .pool import open_pool
from .scheduler import Scheduler
from .slide import ScaleOption
from .worker import Setup


@dataclass(frozen=True)
class IngestPlan:
    """What an ingest would do. `unchanged` slides need nothing."""

    root: Root
    name: str
    encoder: ResolvedEncoder
    recipe: Recipe
    jobs: list[Job]
    unchanged: list[str]
    verbose: bool
    began: float

    def estimate(self) -> Estimate:
        """Patches and disk space, without starting workers or writing anything."""
        return estimate(self.jobs, self.recipe, self.root, self.verbose)

    def run(
        self,
        *,
        device: str = "auto",
        workers: int | None = None,
        address: str | None = None,
        timeout_s: float = 600,
    ) -> IngestResult:
        if (workers is not None and workers < 1) or not timeout_s > 0:
            raise UsageError("--workers and --timeout must be above 0.")
        result = IngestResult(str(self.root), self.name, unchanged=list(self.unchanged))
        if self.jobs:
            self._run(result, device, workers, address, timeout_s)
        result.seconds = time.monotonic() - self.began
        return result

    def _run(
        self, result: IngestResult, device: str, workers: int | None, address: str | None, timeout_s: float
    ) -> None:
        size_px, jobs = self.recipe.patch_size_px or 0, [job for job in self.jobs if not job.download_problem]
        # On a cluster the GPUs are the nodes', and this one need have none.
        gpus = 0 if address and device in ("auto", "cuda") else count_gpus(device)
        with tempfile.TemporaryDirectory(prefix="fs-encoder-") as scratch:
            engine = plan_engine(self.encoder, size_px, "cuda" if gpus or address else "cpu", Path(scratch))
            store = create_set(self.root, self.name, self.recipe)
            with Publisher(store, result) as publisher:
                for job in self.jobs:
                    if problem := job.download_problem:
                        publisher.add(job.failure(problem).update, 0)
                if not jobs:
                    return
                with open_pool(address, gpus) as pool:
                    if address:
                        has_gpus = device == "cuda" or (
                            device == "auto" and any(node.gpus for node in pool.nodes())
                        )
                        engine = EnginePlan(
                            self.encoder, size_px, "cuda" if has_gpus else "cpu", exports_itself=True
                        )
                    paths = [str(job.file.path) for job in jobs]
                    setup = Setup(
                        engine, pickle.dumps(store), publisher.lease_path, paths, is_remote=bool(address)
                    )
                    with closing(Scheduler(pool, jobs, setup, workers, timeout_s, self._say)) as scheduler:
                        self._say(f"Workers  {scheduler.roll_call()}")
                        self._follow(scheduler, jobs, publisher, result)
                    result.stage_seconds = dict(scheduler.effort)

    def _follow(
        self, scheduler: Scheduler, jobs: list[Job], publisher: Publisher, result: IngestResult
    ) -> None:
        # Patch counts are unknown until a slide is opened, so file size stands for work in the time left.
        weights = {job.file.slide: max(1, job.file.size_bytes) for job in jobs}
        ended_weight, ended_slides, began = 0, 0, time.monotonic()
        with progress_bar("Embedding", sum(weights.values()), self.verbose) as bar:
            while scheduler.has_work:
                tick = scheduler.tick()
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

    def _say(self, line: str) -> None:
        if self.verbose:
            tqdm.write(line, file=sys.stderr)


def plan_ingest(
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
    manifest: Location | None = None,
    shard: tuple[int, int] | None = None,
    verbose: bool = True,
) -> IngestPlan:
    """Find what the set lacks of these slides and levels. The options are those of `fs ingest`."""
    began, levels = time.monotonic(), tuple(sorted(set(map(float, magnifications))))
    base_magnification(levels)
    scale, root = ScaleOption(mpp, force_mpp), store_root(store)
    expected = read_manifest(Path(manifest)) if manifest else {}
    found = discover([paths] if isinstance(paths, str | os.PathLike) else paths)
    resolved = resolve_encoder(encoder, None if weights is None else Path(weights))
    recipe = make_recipe(resolved, levels, patch_size_px, dtype)
    check_set_name(name := name or default_set_name(resolved.name))
    recover_emptied_manifests(root, name)
    records = existing.records if (existing := open_existing(root, name, recipe)) else {}
    files = in_shard(found.files + missing_files(found.files, expected, records), shard)
    every_job = [Job(f, name, levels, scale, records.get(f.slide), expected.get(f.slide)) for f in files]
    jobs = [job for job in every_job if job.is_needed]
    unchanged = [job.file.slide for job in every_job if not job.is_needed]
    plan = IngestPlan(root, name, resolved, recipe, jobs, unchanged, verbose, began)

    size_gb = sum(max(0, job.file.size_bytes) for job in jobs) / 1e9
    share = f"{len(files)} in this shard, " if shard else ""
    lines = [
        f"Slides   {len(found.files)} found, {share}{len(jobs)} to do ({size_gb:.2f} GB)",
        *describe_skipped(found.skipped),
        f"Store    {root}, set {name}",
        f"Encoder  {resolved.name}, {recipe.width} wide, on {patch_size_px} px patches",
        f"Levels   {format_levels(levels)}",
    ]
    plan._say("\n".join(lines))
    return plan


def ingest(
    paths: Location | Iterable[Location],
    store: Location = "fs-store",
    *,
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    timeout_s: float = 600,
    **options: Any,
) -> IngestResult:
    """Embed whatever the set lacks. `options` are those of `plan_ingest`."""
    plan = plan_ingest(paths, store, **options)
    return plan.run(device=device, workers=workers, address=address, timeout_s=timeout_s)
