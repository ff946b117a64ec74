"""The two tasks: what a model outputs, its loss, and the scores read from it."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from featurestore import environment

from ..cohort.cases import Case

SURVIVAL_BINS = 4
_MIN_SPREAD = 1e-9


@dataclass(frozen=True)
class Classification:
    classes: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def targets(self, patients: Sequence[Case]) -> Tensor:
        """(n, 1): the class."""
        return torch.tensor([[self.classes.index(patient.label or "")] for patient in patients])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float(), targets[:, 0])

    def scores(self, logits: Tensor) -> Tensor:
        """(n, classes): probabilities."""
        return logits.double().softmax(1)


@dataclass(frozen=True)
class Survival:
    """A hazard for each bin of time. `edges` are the inner ones: the first and last bins are unbounded."""

    edges: tuple[float, ...]
    censored_weight: float = 1.0
    risk_mean: float = 0.0
    risk_std: float = 1.0

    @staticmethod
    def bin_edges(training: Sequence[Case]) -> tuple[float, ...]:
        """The distinct quartiles of the training patients' event times."""
        times = [patient.time or 0.0 for patient in training if patient.event]
        quantiles = np.quantile(times, np.arange(1, SURVIVAL_BINS) / SURVIVAL_BINS)
        return tuple(np.unique(quantiles).tolist())

    @property
    def outputs(self) -> int:
        return len(self.edges) + 1

    def targets(self, patients: Sequence[Case]) -> Tensor:
        """(n, 2): the bin, and 1 for an event."""
        bins = np.searchsorted(self.edges, [patient.time or 0.0 for patient in patients], side="right")
        return torch.tensor(np.column_stack([bins, [bool(patient.event) for patient in patients]]))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        events = targets[:, 1].float()
        losses: Tensor = _hazard_loss()(logits.float(), targets[:, 0], events, reduction="none")
        return (losses * (events + self.censored_weight * (1 - events))).mean()

    def scores(self, logits: Tensor) -> Tensor:
        """(n, 1): risk. It is minus the sum of the chances of surviving each bin, standardised."""
        summed = (-logits.double()).sigmoid().cumprod(1).sum(1, keepdim=True)
        return (-summed - self.risk_mean) / self.risk_std

    def standardised_on(self, logits: Tensor) -> "Survival":
        """With risks of mean 0 and deviation 1 over these patients, so that all folds' are on one scale."""
        spread, mean = torch.std_mean(replace(self, risk_mean=0, risk_std=1).scores(logits), correction=0)
        return replace(self, risk_mean=float(mean), risk_std=float(spread) if spread > _MIN_SPREAD else 1)


@cache
def _hazard_loss() -> Callable[..., Tensor]:
    # Importing pycox otherwise creates a folder inside site-packages.
    with environment(PYCOX_DATA_DIR=os.environ.get("PYCOX_DATA_DIR", tempfile.gettempdir())):
        from pycox.models.loss import nll_logistic_hazard

    loss: Callable[..., Tensor] = nll_logistic_hazard
    return loss


Objective = Classification | Survival
