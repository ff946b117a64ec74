"""The options of training, beside those of the label table and the patch filter."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurestore import UsageError, as_numbers, option

DEFAULT_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """How models are cross-validated."""

    task: str | None = option(
        None, "Default: survival for times, and classification for a --target.", metavar="NAME"
    )
    folds: int | None = option(None, f"Stratified, by patient. Default: {DEFAULT_FOLDS}.", int)
    splits: str | Path | None = option(None, "Folds from splits_K.csv files.", Path, "DIR")
    splits_by: str | None = option(
        None, "What the split files list, if it could be either.", metavar="slide|patient"
    )
    epochs: int | None = option(None, "Default: the model's paper's.", int)
    lr: float | None = option(None, "The learning rate. Default: the model's paper's.", float)
    batch_size: int | None = option(None, "Patients in each update. Default: the model's paper's.", int)
    magnifications: Any = option(
        None,
        "The levels to read. A one-level model takes the finest.",
        str,
        "M,M...",
        "--magnifications --magnification",
    )
    options: Any = option(
        None, "Models' own options, as `fs models MODEL` lists them.", list[str], "NAME=VALUE", "--option -O"
    )
    standardize: bool = option(True, "Scale features by the training patients' mean and spread.")
    views: bool = option(True, "Train on the set's augmented views too, if it has any.")
    max_patches: int | None = option(None, "Read an even sample of N patches of any larger slide.", int, "N")
    seed: int = option(0, "Decides the folds, the initial weights and the order.")
    device: str = option("auto", "auto takes CUDA where there is a GPU.", metavar="auto|cpu|cuda")

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UsageError("--seed must be from 0 to 4294967295.")
        if self.max_patches is not None and self.max_patches < 1:
            raise UsageError("--max-patches must be above 0.")
        if self.magnifications is not None:
            object.__setattr__(
                self, "magnifications", as_numbers(self.magnifications, "--magnifications", "5,10")
            )
        self.model_options()  # Refuses a malformed one before any work.

    def model_options(self) -> dict[str, Any]:
        """By name: those in `options`, which is a mapping or texts NAME=VALUE, and the three common ones."""
        common = {"epochs": self.epochs, "lr": self.lr, "batch_size": self.batch_size}
        merged = {name: value for name, value in common.items() if value is not None}
        for name, value in (
            self.options.items() if isinstance(self.options, Mapping) else map(_pair, self.options or ())
        ):
            if (name := name.replace("-", "_")) in merged:
                raise UsageError(f"{name} takes one value, and was given twice.")
            merged[name] = value
        return merged


def _pair(text: str) -> tuple[str, Any]:
    name, sign, value = text.partition("=")
    if not sign:
        raise UsageError(f"--option takes NAME=VALUE, as in top_k=10, not {text!r}.")
    return name, value
