"""A Ray actor's side of an ingest: starting its encoders, and running one slide after another."""

import os
import pickle
from dataclasses import dataclass, field, replace

import cv2

from ..core.errors import FeatureStoreError, SlideError, StoreWriteError, brief
from ..core.wording import for_the_shell
from ..embed.embedder import Embedder, Encoding
from ..encoders.engines import EnginePlan
from ..encoders.resolve import file_sha256
from ..slides.fingerprints import change_marks, fingerprint
from ..store.locations import Root, files_of, require_atomic_commits
from ..store.snapshot import Snapshot
from .jobs import Job, Outcome
from .updating import SlideUpdater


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
class Progress:
    """`steps` rises while anything moves. `patches` is (embedded, in all) for each slide under way."""

    steps: int = 0
    patches: dict[str, tuple[int, int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Worker:
    """Lives as long as the run, and takes two jobs at a time."""

    def start(self, setup: Setup, cores: int) -> None:
        cv2.setNumThreads(0)  # This process is ours, and brings its own threads.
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
        self._patches: dict[str, tuple[int, int]] = {}
        self._reads, self._storage_seconds = 0, 0.0

    def progress(self) -> tuple[None, Progress]:
        readers, lanes = self._embedder.readers, self._embedder.lanes
        seconds = {
            "storage": self._storage_seconds,
            "decoding": readers.busy_seconds,
            "the encoder": lanes.busy_seconds,
        }
        return None, Progress(self._reads + readers.steps + lanes.steps, dict(self._patches), seconds)

    @for_the_shell()
    def run(self, job: Job) -> tuple[Outcome, Progress]:
        def report(done: int, total: int) -> None:
            self._patches[job.file.slide] = done, total

        try:
            marks = change_marks(job.file.parts)
            file = job.file.as_it_is_now()
            job = replace(job, file=file, fingerprint=fingerprint(file.parts, self._count_read))
            outcome = SlideUpdater(job, self._stores, self._embedder, report).run()
            # Tiles that were missing for a moment must not be stored as damaged under the whole file's MD5.
            has_losses = any(update.record.lost_patches for update, _ in outcome.updates)
            if change_marks(file.parts) != marks or (
                has_losses and fingerprint(file.parts, self._count_read) != job.fingerprint
            ):
                job = replace(job, fingerprint=None)
                raise SlideError("It changed while it was being read. Run the command again.")
        except (StoreWriteError, MemoryError):  # Whose fault it is, the driver decides.
            raise
        except (FeatureStoreError, OSError) as error:
            outcome = job.failure(str(error))
        except Exception as error:  # A decoder can raise anything, and the slide must still fail alone.
            outcome = job.failure(f"Unexpected {type(error).__name__}: {error}")
        self._patches.pop(job.file.slide, None)
        return outcome, self.progress()[1]

    def _count_read(self, seconds: float) -> None:
        self._storage_seconds += seconds
        self._reads += 1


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
