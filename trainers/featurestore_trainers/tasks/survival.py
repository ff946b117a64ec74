"""The time to an event, of which some patients' is only known to be later than their last visit."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from featurestore import environment

from ..cohort.cases import Case
from .base import Scored, Task, Verdict
from .concordance import concordance

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

_BINS = 4
_RISK_TIE, _MIN_SPREAD = 1e-8, 1e-9


@dataclass(frozen=True)
class Survival(Task):
    """A hazard for each bin of time. `bin_edges` are the inner ones: the first and last bins are unbounded.

    The score is a risk, and the metric is Harrell's c-index.
    """

    name = "survival"
    metric, metric_name = "c_index", "c-index"
    needs_times = True

    bin_edges: tuple[float, ...] = ()
    censored_weight: float = 1.0
    risk_mean: float = 0.0
    risk_std: float = 1.0

    def what_prevents_learning(self, training: Sequence[Case]) -> str | None:
        has_event = any(case.event for case in training)
        return None if has_event else "no event to train on. Check --event and --censored."

    def fitted(self, training: Sequence[Case], schedule: Mapping[str, Any]) -> Self:
        """The edges are the distinct quartiles of the event times."""
        times, events = _outcomes(training)
        edges = np.unique(np.quantile(times[events], np.arange(1, _BINS) / _BINS))
        return replace(self, bin_edges=tuple(edges.tolist()), censored_weight=schedule["censored_weight"])

    def calibrated(self, logits_of_training: "Callable[[], Tensor]") -> Self:
        """The training patients' risks get mean 0 and deviation 1, so that all folds' are on one scale."""
        risks = replace(self, risk_mean=0, risk_std=1).scores(logits_of_training()).numpy()
        deviation = float(risks.std())
        return replace(
            self, risk_mean=float(risks.mean()), risk_std=deviation if deviation > _MIN_SPREAD else 1
        )

    def anonymous_state(self) -> dict[str, Any]:
        """An edge can be one patient's time, and prediction needs only their number."""
        return replace(self, bin_edges=tuple(range(len(self.bin_edges)))).state()

    @property
    def outputs(self) -> int:
        return len(self.bin_edges) + 1

    def targets(self, cases: Sequence[Case]) -> "Tensor":
        """The bin, and 1 for an event."""
        import torch

        times, events = _outcomes(cases)
        return torch.tensor(np.column_stack([np.searchsorted(self.bin_edges, times, side="right"), events]))

    def loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        events = targets[:, 1].float()
        losses = _hazard_loss()(logits.float(), targets[:, 0], events, reduction="none")
        return (losses * (events + self.censored_weight * (1 - events))).mean()

    def scores(self, logits: "Tensor") -> "Tensor":
        """Minus the sum of the chances of surviving each bin, standardised."""
        summed = (-logits.double()).sigmoid().cumprod(1).sum(1, keepdim=True)
        return (-summed - self.risk_mean) / self.risk_std

    def measure(self, cases: Sequence[Case], scores: np.ndarray) -> float | None:
        return c_index(*_outcomes(cases), scores[:, 0])

    def measure_resamples(self, cases: Sequence[Case], scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        times, events = _outcomes(cases)
        # At equal times, an event comes before a censoring.
        order = 2 * np.unique(times, return_inverse=True)[1] + ~events
        return concordance(order, events, scores[:, 0], counts, _RISK_TIE)

    def score_columns(self, scores: np.ndarray) -> dict[str, object]:
        return {"risk": float(scores[0])}

    def truth_columns(self, case: Case) -> dict[str, object]:
        return {"time": case.time, "event": case.event}

    def verdicts(self, cases: Sequence[Case], scores: np.ndarray) -> list[Verdict]:
        """The error is the share of a patient's comparable pairs that are misordered."""
        (times, events), risks, verdicts = _outcomes(cases), scores[:, 0], []
        for time, event, risk in zip(times, events, risks, strict=True):
            earlier, later = events & (times < time), (times > time) & event
            misordered = (earlier & (risks < risk)).sum() + (later & (risks > risk)).sum()
            # Counting two more pairs keeps a patient with a single one from the top of the list.
            error = float(misordered / (earlier.sum() + later.sum() + 2))
            truth = f"{'event' if event else 'censored'} at {time:g}"
            called = f"higher risk than {np.mean(risks < risk):.0%} of the fold"
            verdicts.append(Verdict(truth, called, error, error > 0.5))
        return verdicts

    def plots(self, folds: Sequence[Scored]) -> "dict[str, Figure]":
        return {"kaplan-meier": _kaplan_meier(folds)}

    def solve_linear(
        self, features: np.ndarray, cases: Sequence[Case], penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The Cox score shifts every bin's hazard alike, so risks rank exactly as it does."""
        own_bins, had_event = self.targets(cases).numpy().T
        bins = np.arange(self.outputs)[:, None]
        events, at_risk = ((own_bins == bins) * had_event).sum(1), (own_bins >= bins).sum(1)
        baseline = np.log((events + 0.5) / (at_risk - events + 0.5))
        return np.tile(_ridge_cox(features, cases, penalty), (self.outputs, 1)), baseline

    def held_out_cost(self, logits: "Tensor", cases: Sequence[Case]) -> float:
        return -(self.measure(cases, self.scores(logits).numpy()) or 0)


def c_index(times: np.ndarray, events: np.ndarray, risks: np.ndarray) -> float | None:
    from lifelines.utils import concordance_index

    try:
        return float(concordance_index(times, -risks, events))
    except ZeroDivisionError:
        return None


def _outcomes(cases: Sequence[Case]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([case.time or 0 for case in cases], float), np.array([case.event for case in cases], bool)


@cache
def _hazard_loss() -> Callable[..., "Tensor"]:
    # Importing pycox otherwise creates a folder inside site-packages.
    with environment(PYCOX_DATA_DIR=os.environ.get("PYCOX_DATA_DIR", tempfile.gettempdir())):
        from pycox.models.loss import nll_logistic_hazard

    loss: Callable[..., Tensor] = nll_logistic_hazard
    return loss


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


def _kaplan_meier(folds: Sequence[Scored]) -> "Figure":
    """Each fold is split at its own median, since in format 1 the folds' risks are not on one scale."""
    from lifelines import KaplanMeierFitter

    from featurestore.reports import new_axes

    figure, axes = new_axes("Held-out patients by predicted risk", "Time", "Share without an event")
    halves = {
        patient.id: (patient, risk > np.median(scores))
        for patients, scores in folds
        for patient, risk in zip(patients, scores[:, 0], strict=True)
    }
    for name, is_high, colour in (("Low", False, "C0"), ("High", True, "C3")):
        if half := [patient for patient, high in halves.values() if high == is_high]:
            fitted = KaplanMeierFitter().fit([p.time for p in half], [p.event for p in half])
            fitted.plot_survival_function(
                ax=axes, label=f"{name} risk, {len(half)} patients", color=colour, show_censors=True,
                censor_styles={"marker": "|", "ms": 5},
            )  # fmt: skip
    axes.set(xlabel="Time, in the table's unit", ylim=(0, 1.03))
    axes.legend(frameon=False, loc="lower left")
    return figure
