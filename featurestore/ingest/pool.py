"""The Ray actors that work through the queue of slides. The only file that imports Ray."""

import logging
import math
import os
import secrets
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

from ..errors import FeatureStoreError
from ..store import Store
from .engines import EnginePlan
from .worker import Job, Outcome, Worker

# Ray reads these as it is imported. By default it listens on the LAN, and reports usage.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"
)

import ray
from ray.exceptions import RayError

_JOBS_PER_WORKER = 2
_CRASHES_ALLOWED = 2
_POLL_S = 0.25
# Only job descriptions and thumbnails pass through it.
_OBJECT_STORE_BYTES = 100 << 20
# Ray's sockets lie some 70 characters below its folder, and a socket's path holds 103.
_MAX_TEMP_ROOT_LENGTH = 20
# Ray remembers the first token that a process uses.
_TOKEN = secrets.token_hex(32)


@dataclass(frozen=True)
class Resources:
    workers: int
    cores_each: int
    gpus: int

    @property
    def gpus_each(self) -> float:
        return 1 / math.ceil(self.workers / self.gpus) if self.gpus else 0


@dataclass(frozen=True)
class Tick:
    """Jobs that ended since the last tick, and (embedded, in all) patches of the slides under way."""

    outcomes: list[Outcome]
    under_way: dict[str, tuple[int, int]]


@dataclass
class _Seat:
    actor: Any
    jobs: dict[Any, Job] = field(default_factory=dict)
    asked_progress: Any = None
    progress: dict[str, tuple[int, int]] = field(default_factory=dict)


def run_jobs(
    jobs: list[Job], engine: EnginePlan, store: Store, resources: Resources
) -> Generator[Tick, None, None]:
    """Run the jobs in order. Closing the generator stops every process that it started."""
    # Ray prints a worker's death to stdout, which is for results.
    with private_ray(resources), redirect_stdout(sys.stderr):
        pool = _Pool(jobs, engine, store, resources)
        while pool.has_work:
            yield pool.tick()


class _Pool:
    def __init__(self, jobs: list[Job], engine: EnginePlan, store: Store, resources: Resources) -> None:
        self._actor_class: Any = ray.remote(Worker).options(
            num_cpus=resources.cores_each, num_gpus=resources.gpus_each, max_concurrency=_JOBS_PER_WORKER + 1
        )
        self._actor_arguments = engine, store, resources.cores_each
        self._queue = deque(jobs)
        self._crashes: Counter[str] = Counter()
        self._polled_at = 0.0
        self._seats = self._start(resources.workers)
        self._hand_out()

    @property
    def has_work(self) -> bool:
        return any(seat.jobs for seat in self._seats)

    def tick(self) -> Tick:
        ray.wait([call for seat in self._seats for call in seat.jobs], timeout=_POLL_S)
        outcomes = [outcome for number in range(len(self._seats)) for outcome in self._collect(number)]
        self._hand_out()
        if time.monotonic() - self._polled_at >= _POLL_S:
            self._polled_at = time.monotonic()
            for seat in self._seats:
                _poll(seat)
        running = {job.file.slide for seat in self._seats for job in seat.jobs.values()}
        return Tick(
            outcomes, {s: p for seat in self._seats for s, p in seat.progress.items() if s in running}
        )

    def _start(self, count: int) -> list[_Seat]:
        seats = [_Seat(self._actor_class.remote(*self._actor_arguments)) for _ in range(count)]
        try:
            ray.get([seat.actor.progress.remote() for seat in seats])
        except RayError as error:
            raise FeatureStoreError(
                f"A worker could not start: {str(error).strip().splitlines()[-1]}"
            ) from error
        return seats

    def _hand_out(self) -> None:
        """Every worker gets a slide before any gets a second. A slide that saw a crash runs alone."""
        for held in range(_JOBS_PER_WORKER):
            for seat in self._seats:
                if self._queue and len(seat.jobs) == held:
                    together = [*seat.jobs.values(), self._queue[0]]
                    if not held or not any(self._crashes[job.file.slide] for job in together):
                        job = self._queue.popleft()
                        seat.jobs[seat.actor.run.remote(job)] = job

    def _collect(self, number: int) -> Iterator[Outcome]:
        seat = self._seats[number]
        crashed = False
        for call in ray.wait(list(seat.jobs), num_returns=len(seat.jobs), timeout=0)[0] if seat.jobs else []:
            try:
                yield ray.get(call)
                del seat.jobs[call]
            except RayError:
                crashed = True
        if not crashed:
            return
        ray.kill(seat.actor)
        for job in seat.jobs.values():
            self._crashes[job.file.slide] += 1
            if self._crashes[job.file.slide] <= _CRASHES_ALLOWED:
                self._queue.appendleft(job)
            else:
                yield job.failure("Its worker died every time: it crashes the decoder, or memory ran out.")
        (self._seats[number],) = self._start(1)


def _poll(seat: _Seat) -> None:
    if seat.asked_progress is not None:
        if not ray.wait([seat.asked_progress], timeout=0)[0]:
            return
        try:
            seat.progress = ray.get(seat.asked_progress)
        except RayError:
            seat.progress = {}
    seat.asked_progress = seat.actor.progress.remote()


@contextmanager
def private_ray(resources: Resources) -> Iterator[None]:
    """A Ray of our own, on loopback and behind a token. One that the caller started is used as it is."""
    if ray.is_initialized():
        yield
        return
    root = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fs", dir=root, ignore_cleanup_errors=True) as home:
        # Without this file in its HOME, Ray asks cloud metadata addresses what it is running on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with _environment(HOME=home, RAY_AUTH_TOKEN=_TOKEN, OPENBLAS_NUM_THREADS="1"), catch_warnings():
                # Ray forks only to start other programs.
                filterwarnings("ignore", "lance is not fork-safe")
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=resources.workers * resources.cores_each,
                    num_gpus=resources.gpus,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=home,
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
