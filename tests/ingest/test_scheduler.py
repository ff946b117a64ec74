"""The scheduler on a pool whose workers follow a script, and whose clock moves only when it is waited on."""

from collections import Counter
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_pool import FakePool
from featurestore.core.errors import FeatureStoreError, StoreWriteError
from featurestore.ingest import scheduler as scheduling
from featurestore.ingest.jobs import Job, Outcome
from featurestore.ingest.pool import CallFailedError, Node
from featurestore.ingest.worker import Progress
from featurestore.slides.discover import SlideFile

TIMEOUT_S = 10
ONE, TWO = Node("1", "one", 1, 0), Node("2", "two", 1, 0)
# What can become of an attempt at a slide, and after how many seconds.
SECONDS = {
    "done": 1, "slow": 5 * TIMEOUT_S, "unreadable": 1, "crash": 0.25, "memory": 0.5, "unwritable": 0.5,
    "hang": float("inf"),
}  # fmt: skip
CRASHED = "In 3 attempts alone, it crashed its worker, or memory ran out."
HUNG = "In 3 attempts alone, it made no progress for 10 s (--timeout)."


def take(script):
    """The last entry repeats for ever."""
    return script.pop(0) if len(script) > 1 else script[0]


class ScriptedWorker:
    def __init__(self, pool, node, share):
        self.pool, self.node, self.share = pool, node, share
        self.calls, self.running = [], {}
        self.steps, self.jobs_done, self.is_dead, self.is_killed = 0, 0, False, False
        self.start, self.run, self.progress = (
            SimpleNamespace(remote=method) for method in (self._start, self._run, self._progress)
        )

    def _call(self, seconds, answer):
        assert not self.is_killed
        self.calls.append((future := Future(), self.pool.now + seconds, answer))
        return future

    def _start(self, setup, cores):
        def answer():
            if isinstance(start, Exception):
                raise CallFailedError(str(start), start)

        start = take(self.pool.starts.get(self.node, [1]))
        return self._call(1 if isinstance(start, Exception) else start, answer)

    def _run(self, job):
        slide = job.file.slide
        fate = take(self.pool.fates.get(slide, ["done"]))
        self.pool.attempts.append(SimpleNamespace(slide=slide, node=self.node, beside=[*self.running]))
        self.running[slide] = fate

        def answer():
            if fate == "crash":
                self.is_dead = True
                raise CallFailedError("It died.", None)
            if fate in ("memory", "unwritable"):
                raise CallFailedError(fate, MemoryError() if fate == "memory" else StoreWriteError("Full."))
            del self.running[slide]
            self.steps, self.jobs_done = self.steps + 1, self.jobs_done + 1
            return job.failure("Unreadable.") if fate == "unreadable" else Outcome(job, []), self._report()

        return self._call(SECONDS[fate], answer)

    def _progress(self):
        return self._call(0, lambda: (None, self._report()))

    def _report(self):
        return Progress(self.steps, dict.fromkeys(self.running, (1, 2)), {"decoding": self.jobs_done})

    def advance(self):
        self.steps += any(fate != "hang" for fate in self.running.values())
        self.is_dead |= self.node not in self.pool.alive
        for future, due, answer in self.calls:
            if due <= self.pool.now and not self.is_dead:
                try:
                    future.set_result(answer())
                except CallFailedError as error:
                    future.set_exception(error)
        self.calls = [call for call in self.calls if not call[0].done()]
        while self.is_dead and self.calls:
            self.calls.pop()[0].set_exception(CallFailedError("It died.", None))


class ScriptedPool(FakePool):
    """`fates` scripts each slide's attempts, and `starts` each node's starts, as seconds or an exception.

    `changes` gives the nodes that there are from some second on.
    """

    def __init__(self, nodes=(ONE,), fates=(), starts=(), changes=()):
        self.alive, self.changes = list(nodes), dict(changes)
        self.fates = {slide: list(script) for slide, script in dict(fates).items()}
        self.starts = {node: list(script) for node, script in dict(starts).items()}
        self.now, self.workers, self.attempts, self.said = 0, [], [], []

    def start_actor(self, kind, node, cores, gpus, calls_at_once):
        self.workers.append(ScriptedWorker(self, node, (cores, gpus)))
        return self.workers[-1]

    def kill(self, actor):
        actor.is_killed = True

    def finished(self, calls, timeout_s):
        self.now += timeout_s
        assert self.now < 5000, "The run does not end."
        self.alive = self.changes.get(self.now, self.alive)
        for worker in self.workers:
            if not worker.is_killed:
                worker.advance()
        return super().finished(calls, timeout_s)

    def tried(self):
        return "".join(attempt.slide for attempt in self.attempts)


def run(pool, slides, workers=None, device="cpu", on_tick=lambda tick: None):
    """Each slide's reason for failing, or None. No slide may end twice, and no worker outlive the run."""
    jobs = [Job(SlideFile(slide, Path(f"{slide}.svs"), 1, 0), (20,), {"set": None}) for slide in slides]
    setup, outcomes = SimpleNamespace(device=device), []
    with patch.object(scheduling, "time", SimpleNamespace(monotonic=lambda: 1000 + pool.now)):
        scheduler = scheduling.Scheduler(pool, jobs, setup, workers, TIMEOUT_S, pool.said.append)
        try:
            with closing(scheduler):
                pool.summary = scheduler.start_workers()
                while scheduler.has_work:
                    on_tick(tick := scheduler.tick())
                    outcomes += tick.outcomes
        finally:
            assert all(worker.is_killed for worker in pool.workers)
    pool.effort = scheduler.effort
    assert sorted(outcome.job.file.slide for outcome in outcomes) == sorted(slides)
    return {o.job.file.slide: o.updates[0][0].record.reason if o.updates else None for o in outcomes}


def failures(pool, slides, **options):
    return {slide: reason for slide, reason in run(pool, slides, **options).items() if reason}


def test_slides_go_out_in_order_and_every_worker_gets_one_before_any_gets_two():
    pool = ScriptedPool([ONE, TWO])
    assert failures(pool, "gfedcba") == {}
    assert pool.tried() == "gfedcba"
    assert [attempt.node for attempt in pool.attempts[:4]] == [ONE, TWO, ONE, TWO]
    assert max(len(attempt.beside) for attempt in pool.attempts) == 1
    assert (pool.summary, pool.said, len(pool.workers)) == ("2 on 2 cores of 2 nodes", [], 2)


@pytest.mark.parametrize(
    ("cores", "gpus", "device", "workers", "shares"),
    [
        (8, 0, "cpu", None, [(8, 0)]),
        (20, 0, "cpu", None, [(6, 0)] * 3),
        (2, 0, "cpu", 3, [(0.666, 0)] * 3),
        (64, 0, "cpu", None, [(16, 0)] * 4),  # No more workers than slides.
        (8, 2, "cuda", None, [(4, 1)] * 2),
        (9, 1, "cuda", 3, [(3, 0.333)] * 3),
    ],
)
def test_workers_share_out_a_nodes_cores_and_gpus(cores, gpus, device, workers, shares):
    pool = ScriptedPool([Node("head", "head", 0, 0), Node("1", "one", cores, gpus)])
    run(pool, "abcd", workers, device)
    assert [worker.share for worker in pool.workers] == shares


def test_a_dead_workers_slides_are_redone_first_in_order_and_alone():
    pool = ScriptedPool(fates={"a": ["crash", "done"]})
    assert failures(pool, "abcd") == {}
    assert pool.tried() == "ababcd"
    assert [attempt.beside for attempt in pool.attempts] == [[], ["a"], [], [], [], ["c"]]


@pytest.mark.parametrize(("fate", "reason"), [("crash", CRASHED), ("memory", CRASHED), ("hang", HUNG)])
@pytest.mark.parametrize("bad_attempts", [2, 3])
def test_a_slide_has_three_attempts_alone(fate, reason, bad_attempts):
    pool = ScriptedPool(fates={"a": [fate] * bad_attempts + ["done"]})
    assert run(pool, "a") == {"a": reason if bad_attempts == 3 else None}
    assert pool.tried() == "aaa" and len(pool.workers) == 3


def test_a_crash_in_company_counts_against_neither_slide():
    pool = ScriptedPool(fates={"a": ["crash"], "b": ["done", "crash", "crash", "done"]})
    assert failures(pool, "abc") == {"a": CRASHED}
    assert Counter(pool.tried()) == {"a": 4, "b": 4, "c": 1}


def test_a_slide_that_fails_by_itself_is_not_retried():
    pool = ScriptedPool(fates={"a": ["unreadable"]})
    assert failures(pool, "abc") == {"a": "Unreadable."}
    assert pool.tried() == "abc" and len(pool.workers) == 1


def test_a_hanging_slide_is_given_its_timeout_each_time_and_fails_alone():
    pool = ScriptedPool(fates={"b": ["hang"]})
    assert failures(pool, "abcd") == {"b": HUNG}
    assert 3 * TIMEOUT_S < pool.now < 5 * TIMEOUT_S


def test_a_slow_slide_that_moves_outlasts_the_timeout_and_shows_its_progress():
    pool, ticks = ScriptedPool(fates={"a": ["slow"]}), []
    assert failures(pool, "ab", on_tick=ticks.append) == {}
    assert pool.tried() == "ab"
    assert ticks[len(ticks) // 2].under_way == {"a": (1, 2)} and ticks[-1].under_way == {}


def test_workers_that_keep_crashing_at_once_are_not_taken_for_a_busy_cluster():
    pool = ScriptedPool(fates=dict.fromkeys("abcd", ("crash",)), starts={ONE: [9]})
    assert failures(pool, "abcde") == dict.fromkeys("abcd", CRASHED)


def test_effort_includes_that_of_workers_that_were_replaced():
    pool = ScriptedPool(fates={"c": ["crash", "done"]})
    run(pool, "abc")
    assert len(pool.workers) == 2 and pool.effort == {"decoding": 3}


def test_a_worker_that_fails_to_start_is_tried_three_times():
    pool = ScriptedPool(starts={ONE: [OSError("No."), OSError("No."), 1]})
    assert failures(pool, "ab") == {} and pool.said == []
    pool = ScriptedPool(starts={ONE: [OSError("No.")]})
    with pytest.raises(FeatureStoreError, match=r"Its workers do not start: No\. The same command resumes"):
        run(pool, "ab")
    assert len(pool.workers) == 3 and pool.tried() == ""


def test_failed_starts_that_are_far_apart_do_not_cost_the_node():
    pool = ScriptedPool(fates=dict.fromkeys("abcd", ("crash", "done")), starts={ONE: [OSError("No."), 1] * 5})
    assert failures(pool, "abcd") == {} and len(pool.workers) >= 6


def test_a_node_that_says_why_it_cannot_start_is_left_out_at_once():
    pool = ScriptedPool([ONE, TWO], starts={ONE: [FeatureStoreError("It cannot see the store.")]})
    assert failures(pool, "abc") == {}
    assert pool.said == ["Node     one is left out. It cannot see the store."]
    assert [worker.node for worker in pool.workers] == [ONE, TWO]


def test_the_work_begins_without_a_node_that_is_taken_up():
    pool = ScriptedPool([ONE, TWO], starts={ONE: [float("inf")]})
    assert failures(pool, "abc") == {}
    assert {attempt.node for attempt in pool.attempts} == {TWO}


@pytest.mark.parametrize("nodes", [[], [ONE]])
def test_a_run_that_gets_no_worker_stops(nodes):
    with pytest.raises(FeatureStoreError, match=r"no free core for 6\d s"):
        run(ScriptedPool(nodes, starts={ONE: [float("inf")]}), "a")


def test_a_node_that_cannot_write_is_left_out_and_no_slide_is_blamed():
    pool = ScriptedPool([ONE, TWO], fates={"a": ["unwritable", "done"]})
    assert failures(pool, "abcd") == {}
    assert pool.said == ["Node     one is left out. Full."] and len(pool.workers) == 2
    with pytest.raises(FeatureStoreError, match=r"Stopped\. Full\."):
        run(ScriptedPool([ONE, TWO], fates={"a": ["unwritable"]}), "abcd")


def test_a_slide_outlives_any_number_of_lost_nodes():
    nodes = [Node(str(number), f"n{number}", 1, 0) for number in range(5)]
    pool = ScriptedPool(nodes[:1], {"a": ["slow"]}, changes={5.25 * n: [nodes[n]] for n in range(1, 5)})
    assert run(pool, "a") == {"a": None}
    assert [attempt.node for attempt in pool.attempts] == nodes
    assert {"Node     n0 left", "Node     n4 joined"} < set(pool.said)


def test_stopping_midway_kills_every_worker_and_hands_out_no_more():
    def interrupt(tick):
        raise KeyboardInterrupt

    pool = ScriptedPool([ONE, TWO], starts={TWO: [float("inf")]})
    with pytest.raises(KeyboardInterrupt):
        run(pool, "abcd", on_tick=interrupt)
    assert pool.tried() == "ab" and [worker.is_killed for worker in pool.workers] == [True, True]


mishaps = st.sampled_from(["crash", "memory", "hang"])
scripts = st.tuples(st.lists(mishaps, max_size=2), st.sampled_from(["done", "slow", "unreadable"]) | mishaps)


@settings(max_examples=150)
@given(
    st.lists(scripts, min_size=1, max_size=10), st.integers(1, 3), st.lists(st.integers(1, 160), max_size=4)
)
def test_whatever_happens_every_slide_ends_once_and_only_the_hopeless_fail(scripts, workers, moments):
    fates = {f"s{number}": [*first, last] for number, (first, last) in enumerate(scripts)}
    # At each moment the second node is lost, and another takes its place.
    changes = {moment / 4: [ONE, Node(f"at {moment}", "new", 1, 0)] for moment in moments}
    failed = failures(ScriptedPool([ONE, TWO], fates, changes=changes), fates, workers=workers)
    assert failed.keys() == {slide for slide, script in fates.items() if script[-1] not in ("done", "slow")}
