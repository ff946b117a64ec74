"""Regularised logistic or Cox regression on mean features, solved rather than trained by epochs."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..cohort.cases import Case
from ..cohort.folds import inner_splits
from .pooling import MeanPooling
from .schedules import Settings

_PENALTIES = (3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
_INNER_FOLDS = 5
_PENALTY_FOR_FEW_PATIENTS = 30.0


class LinearOptions(Settings):
    penalty: float | None = Field(
        default=None, gt=0, description="Ridge strength (1/C). Default: chosen by inner folds"
    )


class LinearOnMeans(MeanPooling):
    """Ridge logistic or Cox regression on the mean feature. Takes seconds."""

    Options = LinearOptions

    @torch.no_grad()
    def solve(self, means: Tensor, patients: Sequence[Case], seed: int) -> float:
        """Minimise the summed loss plus penalty/2 × |w|², and return the penalty used."""
        self.standardize(self.magnifications[0], means)
        features = (means * self.feature_scale.cpu() + self.feature_shift.cpu()).double().numpy()
        penalty = self.options.penalty or self._choose_penalty(features, patients, seed)
        weights, biases = self.task.solve_linear(features, patients, penalty)
        self.head.weight.copy_(torch.from_numpy(weights))
        self.head.bias.copy_(torch.from_numpy(biases))
        return float(penalty)

    def _choose_penalty(self, features: np.ndarray, patients: Sequence[Case], seed: int) -> float:
        splits = inner_splits(patients, _INNER_FOLDS, seed)
        if len(splits) < 2:
            return _PENALTY_FOR_FEW_PATIENTS
        costs = np.zeros(len(_PENALTIES))
        for fitting, held_out in splits:
            fitted, tested = ([patients[n] for n in part] for part in (fitting, held_out))
            for number, penalty in enumerate(_PENALTIES):
                weights, biases = self.task.solve_linear(features[fitting], fitted, penalty)
                logits = torch.from_numpy(features[held_out] @ weights.T + biases)
                costs[number] += self.task.held_out_cost(logits, tested)
        # Equal costs, as where there are too few events to compare, say nothing.
        return _PENALTIES[int(costs.argmin())] if np.ptp(costs) else _PENALTY_FOR_FEW_PATIENTS
