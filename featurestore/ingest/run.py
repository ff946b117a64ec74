"""Running an ingest, and committing slides as they finish."""

import pickle
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

from ..core.options import with_keywords
from ..core.schema import ENCODER_SOURCE_KEY
from ..encoders.devices import choose_device, count_gpus
from ..encoders.engines import EnginePlan, plan_engine
from ..maintenance.recovery import recover_emptied_manifests
from ..store.durable import writing_to
from ..store.locations import Location, store_root
from ..store.publishing import IngestResult, Publisher
from ..store.snapshot import Snapshot
from ..store.stating import append_statements
from ..store.writing import create_set
from ..system.files import scratch_folder
from ..system.progress import progress_bar
from .jobs import Job, Outcome
from .options import IngestOptions
from .planning import IngestPlan, plan_ingest
from .pool import open_pool
from .scheduler import Scheduler
from .worker import Setup


@with_keywords(options=IngestOptions)
def ingest(
    paths: Location | Iterable[Location] = (),
    store: Location = "fs-store",
    *,
    options: IngestOptions,
    verbose: bool = True,
) -> IngestResult | list[IngestResult]:
    """Tile and embed the slides in these files and folders, as far as the store still lacks them.

    It returns what became of each slide, or a list of such results for a list of encoders. An encoder can
    also be a torch module or a `CustomEncoder`. `verbose=False` silences progress and the log.
    """
    recover_emptied_manifests(store_root(store))
    plan = plan_ingest(paths, store, options=options, verbose=verbose)
    results = {name: IngestResult(str(plan.root), name, unchanged=plan.unchanged[name]) for name in plan.sets}
    if plan.jobs or plan.statements:
        _run(plan, results, options)
    for result in results.values():
        result.seconds = time.monotonic() - plan.began
    is_several = isinstance(options.encoder, list | tuple) or len(results) > 1
    return list(results.values()) if is_several else result


def _run(plan: IngestPlan, results: Mapping[str, IngestResult], options: IngestOptions) -> None:
    device, address = options.device, options.address
    jobs = [job for job in plan.jobs if not job.download_problem and not job.needs_only_amending]
    sets = {name: each for name, each in plan.sets.items() if any(name in job.stored for job in jobs)}
    # On a cluster the GPUs are the nodes', and this one need have none.
    gpus = 0 if (address and device in ("auto", "cuda")) or choose_device(device) == "cpu" else count_gpus()
    with ExitStack() as held:
        scratch = held.enter_context(scratch_folder())
        engines = {
            name: plan_engine(
                each.encoder, each.recipe.patch_size_px or 0, "cuda" if gpus or address else "cpu", scratch
            )
            for name, each in sets.items()
        }
        stores = {
            name: create_set(plan.root, name, each.recipe, {ENCODER_SOURCE_KEY: each.source})
            for name, each in plan.sets.items()
        }
        publishers = {
            name: held.enter_context(Publisher(store, results[name])) for name, store in stores.items()
        }
        # Before any work, so that a command that resumes this one need not say it all again.
        with writing_to(plan.root):
            append_statements(plan.root, plan.statements, plan.mask_files)
        _settle_without_reading(plan.jobs, stores, publishers)
        if not jobs:
            return
        pool = held.enter_context(open_pool(address, gpus))
        if address:
            has_gpus = device == "cuda" or (device == "auto" and any(node.gpus for node in pool.nodes()))
            engines = {
                name: EnginePlan(
                    each.encoder, each.patch_size_px, "cuda" if has_gpus else "cpu", exports_itself=True
                )
                for name, each in engines.items()
            }
        lease_path, paths = next(iter(publishers.values())).lease_path, [str(job.file.path) for job in jobs]
        setup = Setup(
            engines,
            pickle.dumps({name: stores[name] for name in sets}),
            lease_path,
            paths,
            is_remote=bool(address),
        )
        with closing(Scheduler(pool, jobs, setup, options.workers, options.timeout_s, plan.say)) as scheduler:
            plan.say(f"Workers  {scheduler.start_workers()}")
            began = time.monotonic()
            _follow(scheduler, jobs, publishers, plan.verbose)
            seconds = time.monotonic() - began
        for name in sets:
            results[name].embedding_seconds, results[name].stage_seconds = seconds, dict(scheduler.effort)


def _settle_without_reading(
    jobs: Iterable[Job], stores: Mapping[str, Snapshot], publishers: Mapping[str, Publisher]
) -> None:
    amending = {}
    for job in jobs:
        if problem := job.download_problem:
            _publish(job.failure(problem), publishers)
        elif job.needs_only_amending:
            amending[job.file.slide] = job
    for name, store in stores.items():
        for record in store.pictured_records(slide for slide, job in amending.items() if name in job.stored):
            publishers[name].add(amending[record.slide].amended(record), 0)
            publishers[name].commit_if_due()


def _publish(outcome: Outcome, publishers: Mapping[str, Publisher]) -> None:
    statements = tuple(outcome.unrecorded())
    for update, patches in outcome.updates:
        publishers[update.record.feature_set].add(replace(update, statements=statements), patches)


def _follow(
    scheduler: Scheduler, jobs: list[Job], publishers: Mapping[str, Publisher], verbose: bool
) -> None:
    # Patch counts are unknown until a slide is opened, so file size stands for work in the time left.
    weights = {job.file.slide: max(1, job.file.size_bytes) for job in jobs}
    ended_weight, ended_slides, ended_patches, began = 0, 0, 0, time.monotonic()
    with progress_bar("Embedding", sum(weights.values()), verbose) as bar:
        while scheduler.has_work:
            tick = scheduler.tick()
            for outcome in tick.outcomes:
                _publish(outcome, publishers)
                ended_slides += 1
                ended_weight += weights[outcome.job.file.slide]
                ended_patches += sum(patches for _, patches in outcome.updates)
            patches = ended_patches + sum(done for done, _ in tick.under_way.values())
            rate = patches / max(time.monotonic() - began, 1)
            counts = f"{ended_slides}/{len(jobs)} slides, {patches:,} patches, {rate:,.1f} patches/s"
            bar.set_postfix_str(counts, refresh=False)
            partial = sum(weights[s] * done // total for s, (done, total) in tick.under_way.items())
            bar.update(ended_weight + partial - bar.n)
            for publisher in publishers.values():
                publisher.commit_if_due()
