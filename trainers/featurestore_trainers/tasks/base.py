"""What training, prediction and reports ask of a task.

Tasks import torch and matplotlib only inside the methods that need them, so that comparing runs is quick.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from featurestore import FeatureStoreError

from ..cohort.cases import Case

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

Scored = tuple[Sequence[Case], np.ndarray]
"""Cases, and a row of scores for each."""


@dataclass(frozen=True)
class Verdict:
    """How one held-out case fared, for the report. `error` runs from 0 to 1."""

    truth: str
    called: str
    error: float
    is_mistake: bool


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction. A subclass is a frozen dataclass whose fields are saved with each fold."""

    name: ClassVar[str]
    # The main metric's key in metrics.json and its name in print. Higher is better.
    metric: ClassVar[str]
    metric_name: ClassVar[str]
    # Whether cases need a `time` and an `event`, rather than a `label`.
    needs_times: ClassVar[bool] = False

    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, cases: Sequence[Case]) -> Self:
        """The task for a whole cohort. It refuses labels that do not suit it."""
        return cls()

    def prepared(self, cases: Sequence[Case]) -> list[Case]:
        """The cases as this task takes them. Setting their `kind` decides what folds are stratified by."""
        return list(cases)

    def what_prevents_learning(self, training: Sequence[Case]) -> str | None:
        """Words that follow "Fold 0 has", if these cases cannot be learned from."""
        return None

    def fitted(self, training: Sequence[Case], schedule: Mapping[str, Any]) -> Self:
        """With whatever a fold takes from its training cases before its model is built."""
        return self

    def calibrated(self, logits_of_training: "Callable[[], Tensor]") -> Self:
        """With whatever a fold takes from its trained model's outputs on its training cases."""
        return self

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many logits a model gives for a case."""

    @abstractmethod
    def targets(self, cases: Sequence[Case]) -> "Tensor":
        """What the loss compares the logits with, as one row for each case."""

    @abstractmethod
    def loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """The loss to minimise, as the mean over the cases."""

    @abstractmethod
    def scores(self, logits: "Tensor") -> "Tensor":
        """Predictions from logits, one row a case. The folds of a run are averaged on this scale."""

    @abstractmethod
    def measure(self, cases: Sequence[Case], scores: np.ndarray) -> float | None:
        """The main metric, or None where it is undefined."""

    @abstractmethod
    def score_columns(self, scores: np.ndarray) -> dict[str, object]:
        """One case's scores, as columns of a CSV file."""

    def truth_columns(self, case: Case) -> dict[str, object]:
        return {"label": case.label}

    def measure_resamples(self, cases: Sequence[Case], scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The main metric under each row of `counts`, which says how often each case was drawn."""
        drawn = (np.arange(len(cases)).repeat(own) for own in counts)
        return np.array(
            [
                self.measure([cases[n] for n in rows.tolist()], scores[rows]) if len(rows) else None
                for rows in drawn
            ],
            float,
        )

    def more_metrics(self, folds: Sequence[Scored]) -> dict[str, Any]:
        """Further entries of metrics.json."""
        return {}

    @classmethod
    def describe_more(cls, metrics: Mapping[str, Any]) -> list[str]:
        """The entries of `more_metrics` in words."""
        return []

    def describe_scores(self, scores: np.ndarray) -> str:
        return ", ".join(f"{name} {value:.2f}" for name, value in self.score_columns(scores).items())

    def verdicts(self, cases: Sequence[Case], scores: np.ndarray) -> list[Verdict]:
        return [
            Verdict(str(c.label), self.describe_scores(own), 0, False)
            for c, own in zip(cases, scores, strict=True)
        ]

    def plots(self, folds: Sequence[Scored]) -> "dict[str, Figure]":
        """Figures of the held-out results, by the name of their file."""
        return {}

    def solve_linear(
        self, features: np.ndarray, cases: Sequence[Case], penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weights and biases of the model `linear`."""
        raise FeatureStoreError(
            f"linear has no solution for {self.name}. Use mean, which is trained by epochs."
        )

    def held_out_cost(self, logits: "Tensor", cases: Sequence[Case]) -> float:
        """What inner folds add up to choose a setting. Lower is better."""
        return len(cases) * float(self.loss(logits, self.targets(cases)))

    def state(self) -> dict[str, Any]:
        """What a fold adds to the cohort's task, for JSON."""
        return {name: value for name, value in asdict(self).items() if name != "classes"}

    def anonymous_state(self) -> dict[str, Any]:
        """Enough of that to predict, and nothing of any one patient."""
        return self.state()

    def with_state(self, state: Mapping[str, Any]) -> Self:
        own = {each.name: state[each.name] for each in fields(self) if each.name in state}
        return replace(self, **{name: tuple(v) if isinstance(v, list) else v for name, v in own.items()})
