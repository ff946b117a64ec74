"""Regularised logistic or Cox regression on mean features, solved rather than trained by epochs."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..cohort.cases import Case
from ..cohort.folds import inner_splits
from ..tasks.metrics import main_metric
from ..tasks.objectives import Classification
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
        weights, biases = self._regress(features, patients, penalty)
        self.head.weight.copy_(torch.from_numpy(weights))
        self.head.bias.copy_(torch.from_numpy(biases))
        return float(penalty)

    def _choose_penalty(self, features: np.ndarray, patients: Sequence[Case], seed: int) -> float:
        is_survival = not isinstance(self.objective, Classification)
        splits = inner_splits(patients, _INNER_FOLDS, seed)
        if not splits or (is_survival and sum(bool(patient.event) for patient in patients) < _INNER_FOLDS):
            return _PENALTY_FOR_FEW_PATIENTS
        costs = np.zeros(len(_PENALTIES))
        for fitting, held_out in splits:
            for number, penalty in enumerate(_PENALTIES):
                weights, biases = self._regress(features[fitting], [patients[i] for i in fitting], penalty)
                logits = torch.from_numpy(features[held_out] @ weights.T + biases)
                costs[number] += self._cost(logits, [patients[i] for i in held_out])
        return _PENALTIES[int(costs.argmin())]

    def _cost(self, logits: Tensor, patients: Sequence[Case]) -> float:
        """For classes it is the log loss, since AUC is blind to whether probabilities mean anything."""
        if isinstance(self.objective, Classification):
            return len(patients) * float(self.objective.loss(logits, self.objective.targets(patients)))
        return -(main_metric(patients, self.objective.scores(logits).numpy(), ()) or 0)

    def _regress(
        self, features: np.ndarray, patients: Sequence[Case], penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        targets, outputs = self.objective.targets(patients).numpy(), self.objective.outputs
        if not isinstance(self.objective, Classification):
            # The Cox score shifts every bin's hazard alike, so risks rank exactly as it does.
            bins = np.arange(outputs)[:, None]
            events, at_risk = ((targets[:, 0] == bins) * targets[:, 1]).sum(1), (targets[:, 0] >= bins).sum(1)
            baseline = np.log((events + 0.5) / (at_risk - events + 0.5))
            return np.tile(_ridge_cox(features, patients, penalty), (outputs, 1)), baseline
        from sklearn.linear_model import LogisticRegression

        fitted = LogisticRegression(C=1 / penalty, max_iter=1000).fit(features, targets[:, 0])
        weights, biases = np.zeros((outputs, features.shape[1])), np.full(outputs, -30.0)
        # For two classes scikit-learn gives one row, that of the second against the first.
        biases[fitted.classes_] = 0
        rows = fitted.classes_[-len(fitted.coef_) :]
        weights[rows], biases[rows] = fitted.coef_, fitted.intercept_
        return weights, biases


def _ridge_cox(features: np.ndarray, patients: Sequence[Case], penalty: float) -> np.ndarray:
    """Breslow's partial likelihood."""
    times = np.array([patient.time for patient in patients], float)
    order = np.argsort(-times, kind="stable")
    features, events = features[order], np.array([patient.event for patient in patients], float)[order]
    last_tied = np.searchsorted(-times[order], -times[order], side="right") - 1

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = features @ weights
        log_at_risk = np.logaddexp.accumulate(scores)[last_tied]
        shift = scores.max()
        hazards = np.bincount(last_tied, events * np.exp(shift - log_at_risk), len(scores))
        expected = np.exp(scores - shift) * hazards[::-1].cumsum()[::-1]
        loss = events @ (log_at_risk - scores) + penalty / 2 * weights @ weights
        return loss, (expected - events) @ features + penalty * weights

    from scipy.optimize import minimize

    return np.asarray(minimize(loss_and_gradient, np.zeros(features.shape[1]), jac=True, method="L-BFGS-B").x)
