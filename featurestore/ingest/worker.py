"""A Ray actor's side of an ingest: starting its encoders, and running one slide after another."""

import hashlib
import os
import pickle
import time
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import FeatureStoreError, StoreWriteError
from ..embed.embedder import Embedder, Encoding
from ..encoders.engines import EnginePlan
from ..encoders.resolve import file_sha256
from ..slides.discover import SlideFile
from ..store.locations import Root, brief, files_of, require_atomic_commits
from ..store.snapshot import Snapshot
from .jobs import Job, Outcome
from .updating import SlideUpdater

_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class Setup:
    """What a worker starts from. The sets stay pickled until the worker can say why they do not open."""

    engines: dict[str, EnginePlan]
    pickled_stores: bytes
    lease_path: str
    slide_paths: list[str]
    is_remote: bool

    @property
    def device(self) -> str:
        return next(iter(self.engines.values())).device


@dataclass(frozen=True)
class Pulse:
    """`steps` rises while anything moves. `patches` is (embedded, in all) for each slide under way."""

    steps: int = 0
    patches: dict[str, tuple[int, int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Worker:
    """Lives as long as the run, and takes two jobs at a time."""

    def start(self, setup: Setup, cores: int) -> None:
        try:
            self._stores: dict[str, Snapshot] = pickle.loads(setup.pickled_stores)
            root = next(iter(self._stores.values())).location
            files_of(root).head(setup.lease_path)
        except (FeatureStoreError, OSError) as error:
            raise FeatureStoreError(f"It cannot see the store ({brief(error)}).") from None
        if setup.is_remote:
            _check_node(setup, root)
        encodings = {
            name: Encoding(plan.start(cores), self._stores[name].recipe)
            for name, plan in setup.engines.items()
        }
        self._embedder = Embedder(encodings, cores)
        self._progress: dict[str, tuple[int, int]] = {}
        self._reads, self._storage_seconds = 0, 0.0

    def pulse(self) -> tuple[None, Pulse]:
        readers, lanes = self._embedder.readers, self._embedder.lanes
        seconds = {
            "storage": self._storage_seconds,
            "decoding": readers.busy_seconds,
            "the encoder": lanes.busy_seconds,
        }
        return None, Pulse(self._reads + readers.steps + lanes.steps, dict(self._progress), seconds)

    def run(self, job: Job) -> tuple[Outcome, Pulse]:
        def report(done: int, total: int) -> None:
            self._progress[job.file.slide] = done, total

        try:
            outcome = SlideUpdater(job, self._stores, self._embedder, report).run(self._fingerprint(job.file))
        except (StoreWriteError, MemoryError):  # Whose fault it is, the driver decides.
            raise
        except (FeatureStoreError, OSError) as error:
            outcome = job.failure(str(error))
        except Exception as error:  # A decoder can raise anything, and the slide must still fail alone.
            outcome = job.failure(f"Unexpected {type(error).__name__}: {error}")
        self._progress.pop(job.file.slide, None)
        return outcome, self.pulse()[1]

    def _fingerprint(self, file: SlideFile) -> str:
        """MD5, as a GDC manifest lists. Its large sequential reads also fill the page cache."""
        digest, buffer = hashlib.md5(usedforsecurity=False), np.empty(_READ_BYTES, np.uint8).data
        for path in (file.path, *file.companions):
            with path.open("rb", buffering=0) as stream:
                count = 1
                while count:
                    began = time.perf_counter()
                    count = stream.readinto(buffer)
                    self._storage_seconds += time.perf_counter() - began
                    self._reads += 1
                    digest.update(buffer[:count])
        return f"md5:{digest.hexdigest()}"


def _check_node(setup: Setup, root: Root) -> None:
    if unseen := [path for path in setup.slide_paths if not os.access(path, os.R_OK)]:
        raise FeatureStoreError(f"It cannot read {len(unseen)} of the slides, such as {unseen[0]}.")
    for encoder in (plan.encoder for plan in setup.engines.values()):
        weights = encoder.weights
        if weights and (not os.access(weights, os.R_OK) or file_sha256(weights) != encoder.weights_sha256):
            raise FeatureStoreError(
                f"It cannot see the weights, {weights}. Put them, or HF_HOME, on a shared disk."
            )
    require_atomic_commits(root)
