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
from .worker import Progress, Setup, Worker

_JOBS_PER_WORKER = 2
# Beyond this, one process's reading threads would queue for the interpreter.
_CORES_PER_CPU_WORKER = 8
_ATTEMPTS_ALONE = 3
_START_ATTEMPTS = 3
_TICK_S, _PROGRESS_S, _NODE_CHECK_S = 0.25, 1.0, 2.0
# The work waits this long for the first nodes to report, in case some are taken up by other jobs.
_START_WAIT_S = 60


@dataclass(frozen=True)
class Tick:
    """Jobs that ended since the last tick, and (embedded, in all) patches of the slides under way."""

    outcomes: list[Outcome]
    under_way: dict[str, tuple[int, int]]


@dataclass(eq=False)
class _Slot:
    node: Node
    actor: Any
    starting: Any
    jobs: dict[Any, Job] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    progress_call: Any = None
    asked_at: float = 0.0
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
        self._slots: list[_Slot] = []
        self._nodes: list[Node] | None = None
        self._excluded_nodes: dict[str, str] = {}
        self._failed_starts: Counter[str] = Counter()
        self._suspects: set[str] = set()
        self._failures_alone: Counter[str] = Counter()
        self._ended: list[Outcome] = []
        self._nodes_checked_at = self._had_workers_at = time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._queue) or any(slot.jobs for slot in self._slots)

    def start_workers(self) -> str:
        """Start every node's workers, so that a node's trouble is reported before the work begins."""
        began = time.monotonic()
        self._update_nodes()
        while not (ready := [slot for slot in self._slots if slot.starting is None]) or (
            len(ready) < len(self._slots) and time.monotonic() - began < _START_WAIT_S
        ):
            self._poll()
        nodes = {slot.node for slot in ready}
        gpus = f"{sum(node.gpus for node in nodes)} GPUs and " if self._setup.device == "cuda" else ""
        spread = f" of {len(nodes)} nodes" if len(nodes) > 1 else ""
        return f"{len(ready)} on {gpus}{sum(node.cores for node in nodes):g} cores{spread}"

    def tick(self) -> Tick:
        self._hand_out()
        self._poll()
        self._hand_out()
        ended, self._ended = self._ended, []
        running = {job.file.slide for slot in self._slots for job in slot.jobs.values()}
        return Tick(
            ended, {s: n for slot in self._slots for s, n in slot.progress.patches.items() if s in running}
        )

    def close(self) -> None:
        while self._slots:
            self._stop_worker(self._slots[-1])

    def _poll(self) -> None:
        if time.monotonic() - self._nodes_checked_at >= _NODE_CHECK_S:
            self._update_nodes()
        calls = [
            c
            for slot in self._slots
            for c in (slot.starting, slot.progress_call, *slot.jobs)
            if c is not None
        ]
        finished = self._pool.finished(calls, _TICK_S)
        for slot in list(self._slots):
            if slot.starting is None:
                self._collect_results(slot, finished)
            elif slot.starting in finished:
                self._finish_starting(slot)

    def _update_nodes(self) -> None:
        now = self._nodes_checked_at = time.monotonic()
        nodes = [node for node in self._pool.nodes() if self._workers_for(node)]
        for node in set(nodes) ^ set(nodes if self._nodes is None else self._nodes):
            self._say(f"Node     {node.address} {'joined' if node in nodes else 'left'}")
        self._nodes = nodes
        for slot in [slot for slot in self._slots if slot.node not in nodes]:
            self._stop_worker(slot)
        running = Counter(slot.node for slot in self._slots)
        for node in (node for node in nodes if node.id not in self._excluded_nodes and self._queue):
            count = self._workers_for(node)
            # Ray counts resources in steps of 0.0001, and a share that rounds up would not fit.
            cores = math.floor(1000 * node.cores / count) / 1000
            gpus = (
                math.floor(1000 / math.ceil(count / node.gpus)) / 1000 if self._setup.device == "cuda" else 0
            )
            for _ in range(count - running[node]):
                actor = self._pool.start_actor(Worker, node, int(cores) or cores, gpus, _JOBS_PER_WORKER + 1)
                self._slots.append(_Slot(node, actor, actor.start.remote(self._setup, max(1, int(cores)))))
        if nodes and all(node.id in self._excluded_nodes for node in nodes) and not self._slots:
            raise FeatureStoreError(f"Stopped. {self._excluded_nodes[nodes[0].id]} The same command resumes.")
        if any(slot.starting is None for slot in self._slots):
            self._had_workers_at = now
        elif now - self._had_workers_at > max(self._timeout_s, _START_WAIT_S):
            kind = "GPU" if self._setup.device == "cuda" else "core"
            raise FeatureStoreError(
                f"Ray has had no free {kind} for {now - self._had_workers_at:.0f} s. The same "
                "command resumes."
            )

    def _workers_for(self, node: Node) -> int:
        usual = (
            node.gpus if self._setup.device == "cuda" else math.ceil(node.cores // 1 / _CORES_PER_CPU_WORKER)
        )
        return usual and min(self._job_count, self._workers_per_node or usual)

    def _finish_starting(self, slot: _Slot) -> None:
        try:
            self._pool.result(slot.starting)
            # It may crash again before the nodes are next checked.
            slot.starting, self._had_workers_at = None, time.monotonic()
            self._failed_starts[slot.node.id] = 0
        except CallFailedError as error:
            self._failed_starts[slot.node.id] += 1
            self._stop_worker(slot)
            if isinstance(error.cause, FeatureStoreError):
                self._exclude_node(slot.node, str(error.cause))
            elif self._failed_starts[slot.node.id] >= _START_ATTEMPTS * self._workers_for(slot.node):
                self._exclude_node(slot.node, f"Its workers do not start: {error}")

    def _collect_results(self, slot: _Slot, finished: set[Any]) -> None:
        now, trouble = time.monotonic(), None
        for call in finished.intersection([*slot.jobs, slot.progress_call]):
            try:
                outcome, progress = self._pool.result(call)
            except CallFailedError as error:
                trouble = error
                continue
            if outcome or progress.steps > slot.progress.steps:
                slot.moved_at = now
            if progress.steps >= slot.progress.steps:
                slot.progress = progress
            if outcome:
                self._ended.append(outcome)
                del slot.jobs[call]
            else:
                slot.progress_call = None
        if trouble and isinstance(trouble.cause, StoreWriteError):
            self._exclude_node(slot.node, str(trouble.cause))
            self._stop_worker(slot)
        elif trouble:
            self._blame(slot, "it crashed its worker, or memory ran out")
        elif slot.jobs and now - slot.moved_at > self._timeout_s:
            self._blame(slot, f"it made no progress for {self._timeout_s:g} s (--timeout)")
        elif slot.jobs and slot.progress_call is None and now - slot.asked_at >= _PROGRESS_S:
            slot.progress_call, slot.asked_at = slot.actor.progress.remote(), now

    def _blame(self, slot: _Slot, what: str) -> None:
        """A slide is blamed only when it ran alone, on a node that is still there."""
        jobs = list(slot.jobs.values())
        if slot.node in self._pool.nodes():
            self._suspects.update(job.file.slide for job in jobs)
            if len(jobs) == 1:
                self._failures_alone[jobs[0].file.slide] += 1
                if self._failures_alone[jobs[0].file.slide] >= _ATTEMPTS_ALONE:
                    self._ended.append(jobs[0].failure(f"In {_ATTEMPTS_ALONE} attempts alone, {what}."))
                    slot.jobs.clear()
        self._stop_worker(slot)
        self._nodes_checked_at = 0

    def _exclude_node(self, node: Node, problem: str) -> None:
        if node.id not in self._excluded_nodes:
            self._excluded_nodes[node.id] = problem
            self._say(f"Node     {node.address} is left out. {problem}")
        self._nodes_checked_at = 0

    def _stop_worker(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._queue.extendleft(reversed(slot.jobs.values()))
        self.effort.update(slot.progress.seconds)
        self._pool.kill(slot.actor)

    def _hand_out(self) -> None:
        """Every worker gets a slide before any gets a second. A slide that saw a crash runs alone."""
        for held in range(_JOBS_PER_WORKER):
            for slot in self._slots:
                if self._queue and slot.starting is None and len(slot.jobs) == held:
                    together = {job.file.slide for job in (*slot.jobs.values(), self._queue[0])}
                    if not held or not together & self._suspects:
                        job = self._queue.popleft()
                        slot.jobs[slot.actor.run.remote(job)] = job
                        slot.moved_at = time.monotonic()
