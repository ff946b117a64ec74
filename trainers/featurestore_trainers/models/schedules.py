"""How a model is optimised."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

_LOOKAHEAD_STEPS, _LOOKAHEAD_SHARE = 6, 0.5
_EXPONENTIAL_FACTOR = 0.99
_PLATEAU_EPOCHS, _PLATEAU_FACTOR = 5, 0.8


class Settings(BaseModel):
    """Values that a user can set by name. They are checked, and parsed from text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Schedule(Settings):
    epochs: int = Field(ge=1, description="Passes over the training patients")
    lr: float = Field(gt=0, description="Learning rate")
    batch_size: int = Field(default=1, ge=1, description="Patients an update")
    optimizer: Literal["adam", "adamw", "radam-lookahead"] = Field(
        default="adam", description="adam, adamw or radam-lookahead"
    )
    weight_decay: float = Field(default=1e-5, ge=0, description="On every parameter")
    beta1: float = Field(default=0.9, ge=0, lt=1, description="Adam's first moment")
    beta2: float = Field(default=0.999, ge=0, lt=1, description="Adam's second moment")
    decay: Literal["none", "cosine", "exponential", "plateau"] = Field(
        default="none", description="Of the rate: none, cosine, exponential or plateau"
    )
    final_lr: float = Field(default=0, ge=0, description="Where cosine decay ends")
    balanced: bool = Field(
        default=False, description="Draw each class, or each bin and outcome, equally often"
    )
    patience: int = Field(
        default=0, ge=0, description="Above 0: keep the best validation epoch, and stop this long after it"
    )
    min_epochs: int = Field(default=0, ge=0, description="Never stop before this")
    censored_weight: float = Field(default=1, gt=0, description="Of censored patients in the survival loss")

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        options: dict[str, Any] = {
            "lr": self.lr,
            "betas": (self.beta1, self.beta2),
            "weight_decay": self.weight_decay,
        }
        if self.optimizer == "radam-lookahead":
            optimizer = torch.optim.RAdam(parameters, decoupled_weight_decay=True, foreach=True, **options)
            optimizer.register_step_post_hook(_look_ahead)
            return optimizer
        return (torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam)(
            parameters, fused=True, **options
        )

    def rate(self, epoch: int, validation_losses: Sequence[float]) -> float:
        """A function of the history alone, so that a resumed run continues exactly."""
        if self.decay == "cosine":
            return (
                self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
            )
        if self.decay == "exponential":
            return self.lr * _EXPONENTIAL_FACTOR**epoch
        rate, best, stalled = self.lr, math.inf, 0
        for loss in validation_losses if self.decay == "plateau" else ():
            best, stalled = (loss, 0) if loss < best else (best, stalled + 1)
            if stalled > _PLATEAU_EPOCHS:
                rate, stalled = rate * _PLATEAU_FACTOR, 0
        return rate


@torch.no_grad()
def _look_ahead(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Every few steps, pull slow weights towards the fast ones and restart from them."""
    for parameter, state in optimizer.state.items():
        if state["step"] % _LOOKAHEAD_STEPS == 0:
            slow = state.setdefault("slow", parameter.clone())
            parameter.copy_(slow.lerp_(parameter, _LOOKAHEAD_SHARE))


HT_MIL_SCHEDULE = Schedule(epochs=100, lr=1e-4, decay="cosine")
# HIPT's. The published survival figures of most baselines were trained with it.
HIPT_SURVIVAL_SCHEDULE = Schedule(epochs=20, lr=2e-4, batch_size=32, balanced=True)
BAG_CLASSIFICATION_SCHEDULE = Schedule(epochs=20, lr=2e-4, batch_size=8)
