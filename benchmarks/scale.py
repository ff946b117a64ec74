"""The store at 10,000 slides, and the driver under 64 workers. Features are small and made up."""

import os
import pickle
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from featurestore import IngestResult, Recipe, open_store
from featurestore.core.grid import z_sorted
from featurestore.ingest import scheduler
from featurestore.ingest.jobs import Job, Outcome
from featurestore.ingest.pool import open_pool
from featurestore.ingest.worker import Progress
from featurestore.slides.discover import SlideFile
from featurestore.store.publishing import Publisher
from featurestore.store.writing import create_set
from made_stores import stage
from timing import FS, SCRATCH, main, median_seconds, peak_bytes, report, run_timed

LEVELS = {20.0: (z_sorted(np.argwhere(np.ones((4, 4)))), np.ones((16, 32)))}
# 15,000 patches at the 3,500 a second that arithmetic gives for ViT-L on an H100.
SECONDS_PER_SLIDE = 4.3


def metadata_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.lance/_*/*"))


def paced_metadata_bytes(folder, count):
    """As after an ingest that finishes a slide every second: real commits, on a clock that is set."""
    store, now = create_set(folder, "paced", Recipe(width=32)), 0
    sys.modules[Publisher.__module__].time = SimpleNamespace(monotonic=lambda: now)
    with Publisher(store, IngestResult("", "")) as publisher:
        for now in range(count):
            publisher.add(stage(store, f"s{now}", LEVELS), 16)
            publisher.commit_if_due()
    sys.modules[Publisher.__module__].time = time
    return metadata_bytes(folder)


def slides():
    rows = []
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
            folder = Path(name)
            for number in range(count):
                torch.save(torch.rand(16, 32), folder / f"s{number}.pt")
            began = time.perf_counter()
            peak = peak_bytes(FS, "import", folder, "--format", "clam", "--store", folder / "store")
            seconds = time.perf_counter() - began
            paced = paced_metadata_bytes(folder / "paced", count)
            opening = median_seconds(lambda: open_store(folder / "paced").read("s500", 20))  # noqa: B023
            status = run_timed(FS, "status", "--store", folder / "paced")[0]
            per_slide = [1e3 * seconds, peak / 1e3, metadata_bytes(folder / "store") / 1e3, paced / 1e3]
            rows.append([count, *(value / count for value in per_slide), peak / 1e6, opening, status])
    headers = [
        "slides",
        "import, ms each",
        "memory, kB each",
        "metadata, kB each",
        "the same, paced",
        "memory, MB",
        "open and read one, s",
        "fs status, s",
    ]
    report("Ten times the slides", headers, rows)


class SimulatedWorker:
    """Sleeps instead of embedding, one slide at a time, and then writes a real fragment."""

    def start(self, setup, cores):

        self.store, self.turn, self.busy, self.steps = (
            pickle.loads(setup.pickled_stores),
            threading.Lock(),
            0,
            0,
        )

    def progress(self):
        return None, Progress(self.steps, {}, {"busy": self.busy})

    def run(self, job):
        with self.turn:
            time.sleep(SECONDS_PER_SLIDE)
            self.busy, self.steps = self.busy + SECONDS_PER_SLIDE, self.steps + 1
        update = stage(self.store, job.file.slide, LEVELS)
        return Outcome(
            job, [(replace(update, record=replace(update.record, thumbnail=os.urandom(150_000))), 16)]
        ), self.progress()[1]


def driver(workers=64, slides_each=16):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    scheduler.Worker, scheduler._ROLL_CALL_S = SimulatedWorker, 600
    jobs = [
        Job(SlideFile(f"s{n}", Path("none"), 1, 0), (20,), {"s": None}) for n in range(workers * slides_each)
    ]
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder, open_pool(None, 0) as pool:
        store = create_set(Path(folder), "s", Recipe(width=32))
        setup = SimpleNamespace(device="cpu", pickled_stores=pickle.dumps(store))
        running = scheduler.Scheduler(pool, jobs, setup, workers, 600, print)
        running.start_workers()
        began, cpu_before = time.perf_counter(), time.process_time()
        with Publisher(store, IngestResult("", "")) as publisher:
            while running.has_work:
                for outcome in running.tick().outcomes:
                    publisher.add(*outcome.updates[0])
                publisher.commit_if_due()
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_before
        running.close()
        assert len(open_store(folder).records) == len(jobs)
    rows = [[workers, len(jobs), seconds, running.effort["busy"] / workers / seconds, cpu_seconds / seconds]]
    report(
        "The driver and simulated workers",
        ["workers", "slides", "seconds", "share busy", "driver's cores"],
        rows,
    )


if __name__ == "__main__":
    main(slides=slides, driver=driver)
