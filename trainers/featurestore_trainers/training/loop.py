"""The one training loop."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featurestore import FeatureStoreError, written_whole

from ..cohort.cases import Case
from ..models.base import Model
from ..models.linear import LinearOnMeans
from ..models.schedules import Schedule
from .feeding import Feeder

_CHECKPOINT_INTERVAL_S = 20
_SAMPLED_SLIDES, _SAMPLED_PATCHES = 200, 128


@dataclass
class History:
    """One value an epoch."""

    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    waiting_seconds: list[float] = field(default_factory=list)

    @property
    def epochs_since_best(self) -> int:
        return len(self.validation_loss) - 1 - int(np.argmin(self.validation_loss))


def seed_torch(*parts: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(parts).generate_state(1)[0]))


def standardize(model: Model, feeder: Feeder, patients: Sequence[Case]) -> None:
    """From a sample of the training patients' patches at each level."""
    rng, store = np.random.default_rng(0), feeder.store
    slides = rng.permutation([slide for patient in patients for slide in patient.slides]).tolist()
    for level in model.magnifications:
        having = islice((slide for slide in slides if level in store.magnifications(slide)), _SAMPLED_SLIDES)
        requests = [(slide, rng.permutation(store.keys(slide, level))[:_SAMPLED_PATCHES]) for slide in having]
        if requests:
            model.standardize(level, torch.from_numpy(store.lookup(requests, level).features))


@torch.no_grad()
def logits_of(model: Model, feeder: Feeder, patients: Sequence[Case]) -> Tensor:
    """In full precision on any device, so that predictions agree everywhere."""
    model.eval()
    return torch.cat([model(pyramid).logits for pyramid in feeder.stream(feeder.passes(patients))]).cpu()


class Trainer:
    """Fits one model. Every epoch seeds itself, so a run resumed from `checkpoint` equals an unbroken one.

    `chosen` holds the settings that fitting itself decided.
    """

    def __init__(self, model: Model, schedule: Schedule, feeder: Feeder, seed: tuple[int, ...]) -> None:
        self.model, self.schedule, self.feeder, self.seed = model, schedule, feeder, seed
        self.chosen: dict[str, float] = {}
        self.optimizer = schedule.make_optimizer(model.parameters())
        on_cuda = feeder.device.type == "cuda"
        has_bfloat16 = on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self._half = None if not on_cuda else torch.bfloat16 if has_bfloat16 else torch.float16
        self._scaler = torch.amp.GradScaler(enabled=self._half == torch.float16)

    def fit(
        self,
        training: Sequence[Case],
        validation: Sequence[Case],
        checkpoint: Path,
        report: Callable[[float, History], object] = lambda epochs, history: None,
    ) -> History:
        """Leaves the model at its last epoch or, given validation patients, at its best."""
        if isinstance(self.model, LinearOnMeans):
            batches = self.feeder.stream(self.feeder.passes(training), self.model)
            means = torch.cat([batch.top.segments.mean(batch.top.features.float()) for batch in batches])
            self.chosen["penalty"] = self.model.solve(means.cpu(), training, self.seed[0])
            return History()
        history, best = self._restore(checkpoint) if checkpoint.exists() else (History(), None)
        saved_at = time.monotonic()
        while not self._is_finished(history):
            self._run_epoch(training, history, report)
            if validation:
                task, logits = self.model.task, logits_of(self.model, self.feeder, validation)
                history.validation_loss.append(float(task.loss(logits, task.targets(validation))))
                if history.epochs_since_best == 0:
                    best = deepcopy(self.model.state_dict())
            if time.monotonic() - saved_at >= _CHECKPOINT_INTERVAL_S:
                state = {name: part.state_dict() for name, part in self._stateful().items()}
                with written_whole(checkpoint) as partial, partial.open("wb") as file:
                    torch.save({**state, "history": vars(history), "best": best}, file)
                saved_at = time.monotonic()
        if best is not None:
            self.model.load_state_dict(best)
        return history

    def _is_finished(self, history: History) -> bool:
        epochs, schedule = len(history.train_loss), self.schedule
        stalled = bool(history.validation_loss) and history.epochs_since_best >= schedule.patience
        return epochs >= schedule.epochs or (stalled and epochs >= schedule.min_epochs)

    def _run_epoch(
        self, patients: Sequence[Case], history: History, report: Callable[[float, History], object]
    ) -> None:
        began, waited_before, epoch = time.perf_counter(), self.feeder.waited_seconds, len(history.train_loss)
        seed_torch(*self.seed, epoch + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.rate(epoch, history.validation_loss)
        targets = self.model.task.targets(patients)
        order = _balanced_order(targets) if self.schedule.balanced else torch.randperm(len(patients))
        targets = targets[order].to(self.feeder.device)
        updates = [
            self.feeder.passes([patients[i] for i in part.tolist()])
            for part in order.split(self.schedule.batch_size)
        ]
        batches = self.feeder.stream(
            [each for passes in updates for each in passes], self.model, augment=True
        )
        self.model.train()
        total, seen = torch.zeros((), device=self.feeder.device), 0
        for passes in updates:
            for each in passes:
                batch = next(batches)
                with torch.autocast("cuda", self._half) if self._half else nullcontext():
                    loss = self.model.loss(self.model(batch), targets[seen : seen + len(each)])
                share = len(each) / sum(map(len, passes))
                self._scaler.scale(loss if share == 1 else loss * share).backward()
                total.add_(loss.detach(), alpha=len(each))
                seen += len(each)
            self._scaler.step(self.optimizer)
            self._scaler.update()
            self.optimizer.zero_grad()
            report(epoch + seen / len(patients), history)
        next(batches, None)
        if not math.isfinite(mean_loss := float(total) / seen):
            raise FeatureStoreError(f"The loss stopped being finite in epoch {epoch + 1}. Lower --lr.")
        history.train_loss.append(mean_loss)
        history.seconds.append(time.perf_counter() - began)
        history.waiting_seconds.append(self.feeder.waited_seconds - waited_before)

    def _stateful(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self._scaler}

    def _restore(self, checkpoint: Path) -> tuple[History, dict[str, Any] | None]:
        try:
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises many kinds.
            raise FeatureStoreError(
                f"{checkpoint} is damaged. Delete it to start this fold again."
            ) from error
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        return History(**state["history"]), state["best"]


def _balanced_order(targets: Tensor) -> Tensor:
    """Draws with replacement that make every class, or every (bin, event), equally likely."""
    _, kinds, counts = targets.unique(dim=0, return_inverse=True, return_counts=True)
    return torch.multinomial(1 / counts[kinds], len(targets), replacement=True)
