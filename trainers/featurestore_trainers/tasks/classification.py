"""One of several classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from featurestore import FeatureStoreError, as_number

from ..cohort.cases import Case, some_of
from ..cohort.values import class_key
from .base import Scored, Task, Verdict
from .concordance import concordance
from .spread import spread

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

MAX_CLASSES = 200
_FEW_CLASSES, _MAX_GRADES, _MIN_CASES_OF_A_CODE = 5, 10, 3
_MAX_CURVES = 10
# The bias of a class that a fold never saw.
_NEVER = -30.0


@dataclass(frozen=True)
class Classification(Task):
    """Scores are the classes' probabilities, and the metric is the mean AUC of each against the rest."""

    name = "classification"
    metric, metric_name = "auc", "AUC"

    @classmethod
    def of(cls, cases: Sequence[Case]) -> Self:
        _refuse_measurements(cases)
        return cls(tuple(sorted({case.stratum for case in cases})))

    def prepared(self, cases: Sequence[Case]) -> list[Case]:
        """Another table may spell the classes otherwise."""
        spellings = {class_key(name): name for name in self.classes}
        if unknown := sorted({case.stratum for case in cases if class_key(case.stratum) not in spellings}):
            raise FeatureStoreError(
                f"The model knows the classes {', '.join(self.classes)}, but not {', '.join(unknown)}. "
                "Leave those patients out with --where."
            )
        return [replace(case, label=spellings[class_key(case.stratum)]) for case in cases]

    def what_prevents_learning(self, training: Sequence[Case]) -> str | None:
        seen = {case.label for case in training}
        return f"only the class {seen.pop()} to train on." if len(seen) < 2 else None

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def targets(self, cases: Sequence[Case]) -> "Tensor":
        import torch

        return torch.tensor([[self.classes.index(case.stratum)] for case in cases])

    def loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits.float(), targets[:, 0])

    def scores(self, logits: "Tensor") -> "Tensor":
        return logits.double().softmax(1)

    def measure(self, cases: Sequence[Case], scores: np.ndarray) -> float | None:
        """Over the classes that are present."""
        from sklearn.metrics import roc_auc_score

        truth = self._one_hot(cases)
        if (present := truth.any(0)).sum() < 2:
            return None
        return float(roc_auc_score(truth[:, present], scores[:, present], average="macro"))

    def measure_resamples(self, cases: Sequence[Case], scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        shares = [
            concordance(~member, member, score, counts, 0)
            for member, score in zip(self._one_hot(cases).T, scores.T, strict=True)
        ]
        return np.asarray(np.ma.masked_invalid(shares).mean(0).filled(np.nan))

    def more_metrics(self, folds: Sequence[Scored]) -> dict[str, Any]:
        from sklearn.metrics import accuracy_score, f1_score

        accuracies, f1_scores, absent = [], [], []
        for cases, scores in folds:
            truth, called = [case.stratum for case in cases], np.array(self.classes)[scores.argmax(1)]
            present = sorted(set(truth))
            accuracies.append(float(accuracy_score(truth, called)))
            f1_scores.append(float(f1_score(truth, called, labels=present, average="macro", zero_division=0)))
            absent.append([name for name in self.classes if name not in present])
        return {"accuracy": spread(accuracies), "f1": spread(f1_scores), "absent_classes": absent}

    @classmethod
    def describe_more(cls, metrics: Mapping[str, Any]) -> list[str]:
        parts = []
        absent = [names for names in metrics.get("absent_classes", []) if names]
        if metrics["mean"] is not None and absent:
            where = f" from {len(absent)} of the folds" if len(metrics["folds"]) > 1 else ""
            parts.append(f"over the classes present ({', '.join(sorted({*chain(*absent)}))} absent{where})")
        return [*parts, f"accuracy {metrics['accuracy']['mean']:.3f}", f"F1 {metrics['f1']['mean']:.3f}"]

    def score_columns(self, scores: np.ndarray) -> dict[str, object]:
        chances = {f"p_{name}": value for name, value in zip(self.classes, scores.tolist(), strict=True)}
        return {"prediction": self.classes[int(scores.argmax())], **chances}

    def describe_scores(self, scores: np.ndarray) -> str:
        return f"{self.classes[int(scores.argmax())]} (p = {scores.max():.2f})"

    def verdicts(self, cases: Sequence[Case], scores: np.ndarray) -> list[Verdict]:
        """The error is the chance given to other classes."""
        truths = [self.classes.index(case.stratum) for case in cases]
        return [
            Verdict(self.classes[true], self.describe_scores(own), 1 - float(own[true]), own.argmax() != true)
            for true, own in zip(truths, scores, strict=True)
        ]

    def plots(self, folds: Sequence[Scored]) -> "dict[str, Figure]":
        return {"roc": _roc_curves(folds, self.classes)}

    def solve_linear(
        self, features: np.ndarray, cases: Sequence[Case], penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.linear_model import LogisticRegression

        fitted = LogisticRegression(C=1 / penalty, max_iter=1000).fit(
            features, self.targets(cases)[:, 0].numpy()
        )
        weights, biases = np.zeros((self.outputs, features.shape[1])), np.full(self.outputs, _NEVER)
        # For two classes scikit-learn gives one row, that of the second against the first.
        biases[fitted.classes_] = 0
        rows = fitted.classes_[-len(fitted.coef_) :]
        weights[rows], biases[rows] = fitted.coef_, fitted.intercept_
        return weights, biases

    def _one_hot(self, cases: Sequence[Case]) -> np.ndarray:
        return np.array([[case.label == name for name in self.classes] for case in cases])


def _refuse_measurements(cases: Sequence[Case]) -> None:
    """Ages or ids are not classes. Many classes that are numbered from 0 or 1, and each well filled, are."""
    counts = Counter(case.stratum for case in cases)
    numbers = [number for number in map(as_number, counts) if number is not None]
    is_numeric = len(numbers) == len(counts)
    is_numbering = is_numeric and sorted(numbers) in ([*range(len(counts))], [*range(1, len(counts) + 1)])
    are_codes = is_numbering and min(counts.values()) >= _MIN_CASES_OF_A_CODE
    is_thin = len(counts) > max(_FEW_CLASSES, sum(counts.values()) / 2)
    if is_thin or (is_numeric and len(counts) > _MAX_GRADES and not are_codes):
        raise FeatureStoreError(
            f"The target has {len(counts)} different values among {sum(counts.values())} cases "
            f"({some_of(counts)}), so it is a measurement rather than classes, and there is no regression "
            "yet. Put the values into classes in the table. If they are classes, give them names."
        )
    if len(counts) > MAX_CLASSES:
        raise FeatureStoreError(f"The target has {len(counts)} classes, above the limit of {MAX_CLASSES}.")


def _roc_curves(folds: Sequence[Scored], classes: Sequence[str]) -> "Figure":
    """For each class against the rest: every fold faintly, and their mean."""
    from sklearn.metrics import roc_curve

    from featurestore.reports import literal, new_axes

    figure, axes = new_axes(
        "ROC on held-out patients: folds and their mean", "False positive rate", "True positive rate"
    )
    grid = np.linspace(0, 1, 401)
    shown = list(enumerate(classes))[1 if len(classes) == 2 else 0 :][:_MAX_CURVES]
    for colour, (column, name) in enumerate(shown):
        curves = []
        for patients, scores in folds:
            if 0 < sum(truth := [patient.label == name for patient in patients]) < len(truth):
                false_rates, true_rates, _ = roc_curve(truth, scores[:, column])
                axes.plot(false_rates, true_rates, color=f"C{colour}", alpha=0.25, linewidth=1)
                curves.append(np.interp(grid, false_rates, true_rates))
        if curves:
            axes.plot(
                [0, *grid],
                [0, *np.mean(curves, 0)],
                color=f"C{colour}",
                linewidth=2,
                label=f" {literal(name)}",
            )
    axes.plot([0, 1], [0, 1], ":", color="grey", label=" chance")
    axes.legend(frameon=False, loc="lower right")
    return figure
