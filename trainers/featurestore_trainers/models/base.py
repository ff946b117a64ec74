"""What the training loop asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..data.loaders import Bags, Pyramid
from ..tasks import Task
from .schedules import BAG_CLASSIFICATION_SCHEDULE, HIPT_SURVIVAL_SCHEDULE, Schedule, Settings

# A dimension that barely varies in training must not be blown up.
_MIN_RELATIVE_SPREAD = 0.1


@dataclass(frozen=True)
class Attention:
    """A weight for each patch that the model saw at one level, and the rows that it zoomed into."""

    bags: Bags
    weights: Tensor
    selected: Tensor | None = None


@dataclass(frozen=True)
class Output:
    """`logits` is (cases, outputs). `extras` carries whatever the model's own loss needs."""

    logits: Tensor
    attention: list[Attention] = field(default_factory=list)
    extras: dict[str, Tensor] = field(default_factory=dict)


class Model(nn.Module):
    """A subclass builds its layers in `build`, and maps a Pyramid to an Output in `forward`."""

    Options: ClassVar[type[Settings]] = Settings
    # Several levels, coarsest first, make it a top-down model.
    default_magnifications: ClassVar[tuple[float, ...]] = (20.0,)
    needs_coordinates: ClassVar[bool] = False
    # What training holds for each patch beside its features, as measured.
    activation_bytes_per_patch: ClassVar[int] = 23_000
    classification_schedule: ClassVar[Schedule] = BAG_CLASSIFICATION_SCHEDULE
    survival_schedule: ClassVar[Schedule] = HIPT_SURVIVAL_SCHEDULE

    feature_scale: Tensor
    feature_shift: Tensor

    def __init__(
        self, width: int, task: Task, magnifications: Sequence[float] | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.task = task
        self.magnifications = list(magnifications or self.default_magnifications)
        self.options: Any = self.Options(**options)
        self.register_buffer("feature_scale", torch.ones(len(self.magnifications), width))
        self.register_buffer("feature_shift", torch.zeros(len(self.magnifications), width))
        self.build(width, task.outputs)

    @classmethod
    def describe_options(cls) -> list[list[Any]]:
        """Each option's name, its defaults for classification and survival, and its meaning."""
        return [
            [name, getattr(classification, name), getattr(survival, name), about.description]
            for classification, survival in (
                (cls.Options(),) * 2,
                (cls.classification_schedule, cls.survival_schedule),
            )
            for name, about in type(survival).model_fields.items()
        ]

    @classmethod
    def schedule_for(cls, task: type[Task]) -> Schedule:
        """The attribute TASK_schedule, or the one for classification if the model has none such."""
        return getattr(cls, f"{task.name}_schedule", cls.classification_schedule)

    def build(self, width: int, outputs: int) -> None:
        raise NotImplementedError

    def condensed(self, bags: Bags) -> Bags | None:
        """A far smaller stand-in for one case that trains the model just as well, if there is one."""
        return None

    def loss(self, output: Output, targets: Tensor) -> Tensor:
        """The mean over the cases."""
        return self.task.loss(output.logits, targets)

    @classmethod
    def ensemble(cls, models: Sequence[Self], pyramid: Pyramid) -> list[Output]:
        """The output of each fold's model."""
        return [model(pyramid) for model in models]

    @classmethod
    def explained(cls, models: Sequence[Self], pyramid: Pyramid) -> list[Output]:
        """The same for a heatmap, where attention is needed even if it takes more work."""
        return cls.ensemble(models, pyramid)

    def inputs(self, bags: Bags) -> Tensor:
        """The stored features as float32, standardised if `standardize` was called."""
        level = self.magnifications.index(bags.magnification)
        features = bags.features.to(torch.float32, copy=True)
        return torch.addcmul(self.feature_shift[level], features, self.feature_scale[level], out=features)

    def standardize(self, magnification: float, sample: Tensor) -> None:
        """Give each feature of a level mean 0 and variance 1 over these training patches."""
        spread, mean = torch.std_mean(sample.to(self.feature_scale), dim=0, correction=0)
        if spread.any():
            level = self.magnifications.index(magnification)
            self.feature_scale[level] = 1 / spread.clamp(min=_MIN_RELATIVE_SPREAD * float(spread.mean()))
            self.feature_shift[level] = -mean * self.feature_scale[level]
