"""The two tasks: what a model outputs, its loss, and the scores read from it."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..cohort.cases import Patient

SURVIVAL_BINS = 4

# Importing pycox otherwise creates a folder inside site-packages.
os.environ.setdefault("PYCOX_DATA_DIR", tempfile.gettempdir())


@dataclass(frozen=True)
class Classification:
    classes: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def targets(self, patients: Sequence[Patient]) -> Tensor:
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

    @staticmethod
    def bin_edges(training: Sequence[Patient]) -> tuple[float, ...]:
        """The distinct quartiles of the training patients' event times."""
        times = [patient.time or 0.0 for patient in training if patient.event]
        quantiles = np.quantile(times, np.arange(1, SURVIVAL_BINS) / SURVIVAL_BINS)
        return tuple(np.unique(quantiles).tolist())

    @property
    def outputs(self) -> int:
        return len(self.edges) + 1

    def targets(self, patients: Sequence[Patient]) -> Tensor:
        """(n, 2): the bin, and 1 for an event."""
        bins = np.searchsorted(self.edges, [patient.time or 0.0 for patient in patients], side="right")
        return torch.tensor(np.column_stack([bins, [bool(patient.event) for patient in patients]]))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        from pycox.models.loss import nll_logistic_hazard

        events = targets[:, 1].float()
        losses: Tensor = nll_logistic_hazard(logits.float(), targets[:, 0], events, reduction="none")
        return (losses * (events + self.censored_weight * (1 - events))).mean()

    def scores(self, logits: Tensor) -> Tensor:
        """(n, 1): risk, which is minus the sum of the chances of surviving each bin."""
        return -(-logits.double()).sigmoid().cumprod(1).sum(1, keepdim=True)


Objective = Classification | Survival
