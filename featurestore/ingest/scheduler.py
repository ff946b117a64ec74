"""Handing slides to workers on whatever nodes there are, and surviving the loss of either."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import FeatureStoreError, StoreWriteError
from .jobs import Job, Outcome
from .pool import CallFailedError, Node, Pool
from .worker import Pulse, Setup, Worker

_JOBS_PER_WORKER = 2
# Beyond this, one process's reading threads would queue for the interpreter.
_CORES_PER_CPU_WORKER = 8
_ATTEMPTS_ALONE = 3
_START_ATTEMPTS = 3
_TICK_S, _PULSE_S, _CENSUS_S = 0.25, 1.0, 2.0
# The work waits this long for the first nodes to report, in case some are taken up by other jobs.
_ROLL_CALL_S = 60


@dataclass(frozen=True)
class Tick:
    """Jobs that ended since the last tick, and (embedded, in all) patches of the slides under way."""

    outcomes: list[Outcome]
    under_way: dict[str, tuple[int, int]]


@dataclass(eq=False)
class _Seat:
    node: Node
    actor: Any
    starting: Any
    jobs: dict[Any, Job] = field(default_factory=dict)
    pulse: Pulse = field(default_factory=Pulse)
    pulse_call: Any = None
    pulsed_at: float = 0.0
    moved_at: float = 0.0


class Scheduler:
    """Call `tick` while it `has_work`, then `close`. `effort` sums the workers' seconds in each stage."""

    def __init__(
        self,
        pool: Pool,
        jobs: list[Job],
        setup: Setup,
        workers_per_node: int | None,
        timeout_s: float,
        say: Callable[[str], None],
    ) -> None:
        self.effort: Counter[str] = Counter()
        self._pool, self._setup, self._timeout_s, self._say = pool, setup, timeout_s, say
        self._workers_per_node, self._job_count = workers_per_node, len(jobs)
        self._queue = deque(jobs)
        self._seats: list[_Seat] = []
        self._nodes: list[Node] | None = None
        self._barred: dict[str, str] = {}
        self._failed_starts: Counter[str] = Counter()
        self._suspects: set[str] = set()
        self._failures_alone: Counter[str] = Counter()
        self._ended: list[Outcome] = []
        self._census_at = self._staffed_at = time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._queue) or any(seat.jobs for seat in self._seats)

    def roll_call(self) -> str:
        """Start every node's workers, so that a node's trouble is reported before the work begins."""
        began = time.monotonic()
        self._take_census()
        while not (ready := [seat for seat in self._seats if seat.starting is None]) or (
            len(ready) < len(self._seats) and time.monotonic() - began < _ROLL_CALL_S
        ):
            self._listen()
        nodes = {seat.node for seat in ready}
        gpus = f"{sum(node.gpus for node in nodes)} GPUs and " if self._setup.device == "cuda" else ""
        spread = f" of {len(nodes)} nodes" if len(nodes) > 1 else ""
        return f"{len(ready)} on {gpus}{sum(node.cores for node in nodes):g} cores{spread}"

    def tick(self) -> Tick:
        self._hand_out()
        self._listen()
        self._hand_out()
        ended, self._ended = self._ended, []
        running = {job.file.slide for seat in self._seats for job in seat.jobs.values()}
        return Tick(
            ended, {s: n for seat in self._seats for s, n in seat.pulse.patches.items() if s in running}
        )

    def close(self) -> None:
        while self._seats:
            self._dismiss(self._seats[-1])

    def _listen(self) -> None:
        if time.monotonic() - self._census_at >= _CENSUS_S:
            self._take_census()
        calls = [
            c for seat in self._seats for c in (seat.starting, seat.pulse_call, *seat.jobs) if c is not None
        ]
        finished = self._pool.finished(calls, _TICK_S)
        for seat in list(self._seats):
            if seat.starting is None:
                self._attend(seat, finished)
            elif seat.starting in finished:
                self._welcome(seat)

    def _take_census(self) -> None:
        now = self._census_at = time.monotonic()
        nodes = [node for node in self._pool.nodes() if self._workers_for(node)]
        for node in set(nodes) ^ set(nodes if self._nodes is None else self._nodes):
            self._say(f"Node     {node.address} {'joined' if node in nodes else 'left'}")
        self._nodes = nodes
        for seat in [seat for seat in self._seats if seat.node not in nodes]:
            self._dismiss(seat)
        seated = Counter(seat.node for seat in self._seats)
        for node in (node for node in nodes if node.id not in self._barred and self._queue):
            count = self._workers_for(node)
            # Ray counts resources in steps of 0.0001, and a share that rounds up would not fit.
            cores = math.floor(1000 * node.cores / count) / 1000
            gpus = (
                math.floor(1000 / math.ceil(count / node.gpus)) / 1000 if self._setup.device == "cuda" else 0
            )
            for _ in range(count - seated[node]):
                actor = self._pool.start_actor(Worker, node, int(cores) or cores, gpus, _JOBS_PER_WORKER + 1)
                self._seats.append(_Seat(node, actor, actor.start.remote(self._setup, max(1, int(cores)))))
        if nodes and all(node.id in self._barred for node in nodes) and not self._seats:
            raise FeatureStoreError(f"Stopped. {self._barred[nodes[0].id]} The same command resumes.")
        if any(seat.starting is None for seat in self._seats):
            self._staffed_at = now
        elif now - self._staffed_at > max(self._timeout_s, _ROLL_CALL_S):
            kind = "GPU" if self._setup.device == "cuda" else "core"
            raise FeatureStoreError(
                f"Ray has had no free {kind} for {now - self._staffed_at:.0f} s. The same command resumes."
            )

    def _workers_for(self, node: Node) -> int:
        usual = (
            node.gpus if self._setup.device == "cuda" else math.ceil(node.cores // 1 / _CORES_PER_CPU_WORKER)
        )
        return usual and min(self._job_count, self._workers_per_node or usual)

    def _welcome(self, seat: _Seat) -> None:
        try:
            self._pool.result(seat.starting)
            seat.starting = None
        except CallFailedError as error:
            self._failed_starts[seat.node.id] += 1
            self._dismiss(seat)
            if isinstance(error.cause, FeatureStoreError):
                self._bar(seat.node, str(error.cause))
            elif self._failed_starts[seat.node.id] >= _START_ATTEMPTS * self._workers_for(seat.node):
                self._bar(seat.node, f"Its workers do not start: {error}")

    def _attend(self, seat: _Seat, finished: set[Any]) -> None:
        now, trouble = time.monotonic(), None
        for call in finished.intersection([*seat.jobs, seat.pulse_call]):
            try:
                outcome, pulse = self._pool.result(call)
            except CallFailedError as error:
                trouble = error
                continue
            if outcome or pulse.steps > seat.pulse.steps:
                seat.moved_at = now
            if pulse.steps >= seat.pulse.steps:
                seat.pulse = pulse
            if outcome:
                self._ended.append(outcome)
                del seat.jobs[call]
            else:
                seat.pulse_call = None
        if trouble and isinstance(trouble.cause, StoreWriteError):
            self._bar(seat.node, str(trouble.cause))
            self._dismiss(seat)
        elif trouble:
            self._blame(seat, "it crashed its worker, or memory ran out")
        elif seat.jobs and now - seat.moved_at > self._timeout_s:
            self._blame(seat, f"it made no progress for {self._timeout_s:g} s (--timeout)")
        elif seat.jobs and seat.pulse_call is None and now - seat.pulsed_at >= _PULSE_S:
            seat.pulse_call, seat.pulsed_at = seat.actor.pulse.remote(), now

    def _blame(self, seat: _Seat, what: str) -> None:
        """A slide is blamed only when it ran alone, on a node that is still there."""
        jobs = list(seat.jobs.values())
        if seat.node in self._pool.nodes():
            self._suspects.update(job.file.slide for job in jobs)
            if len(jobs) == 1:
                self._failures_alone[jobs[0].file.slide] += 1
                if self._failures_alone[jobs[0].file.slide] >= _ATTEMPTS_ALONE:
                    self._ended.append(jobs[0].failure(f"In {_ATTEMPTS_ALONE} attempts alone, {what}."))
                    seat.jobs.clear()
        self._dismiss(seat)
        self._census_at = 0

    def _bar(self, node: Node, problem: str) -> None:
        if node.id not in self._barred:
            self._barred[node.id] = problem
            self._say(f"Node     {node.address} is left out. {problem}")
        self._census_at = 0

    def _dismiss(self, seat: _Seat) -> None:
        self._seats.remove(seat)
        self._queue.extendleft(seat.jobs.values())
        self.effort.update(seat.pulse.seconds)
        self._pool.kill(seat.actor)

    def _hand_out(self) -> None:
        """Every worker gets a slide before any gets a second. A slide that saw a crash runs alone."""
        for held in range(_JOBS_PER_WORKER):
            for seat in self._seats:
                if self._queue and seat.starting is None and len(seat.jobs) == held:
                    together = {job.file.slide for job in (*seat.jobs.values(), self._queue[0])}
                    if not held or not together & self._suspects:
                        job = self._queue.popleft()
                        seat.jobs[seat.actor.run.remote(job)] = job
                        seat.moved_at = time.monotonic()
