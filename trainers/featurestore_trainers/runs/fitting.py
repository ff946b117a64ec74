"""Training the folds that a run still lacks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from safetensors.torch import save

from featurestore import (
    FeatureStoreError,
    environment,
    progress_bar,
    write_json,
    written_whole,
)

from ..cohort.folds import hold_out_validation
from ..models.schedules import Schedule
from ..training.feeding import Feeder
from ..training.loop import History, Trainer, logits_of, seed_torch, standardize
from .folder import FoldResult, Run

_CASES_FOR_CALIBRATION = 1000


def train_folds(run: Run, feeder: Feeder, verbose: bool) -> None:
    count, epochs = len(run.settings.folds), run.settings.schedule["epochs"]
    pending = [number for number in range(count) if not (run.fold_folder(number) / "result.json").exists()]
    with (
        _repeatable(feeder.device),
        progress_bar("Training", len(pending) * epochs, verbose and bool(pending)) as bar,
    ):
        for position, number in enumerate(pending):

            def report(
                done: float, history: History, number: int = number, before: int = position * epochs
            ) -> None:
                loss = f", loss {history.train_loss[-1]:.3f}" if history.train_loss else ""
                bar.set_postfix_str(
                    f"fold {number + 1}/{count}, epoch {len(history.train_loss) + 1}{loss}", False
                )
                bar.update(before + done - bar.n)

            _train_fold(run, number, feeder, report)
            bar.update((position + 1) * epochs - bar.n)


def _train_fold(run: Run, number: int, feeder: Feeder, report: Callable[[float, History], None]) -> None:
    settings, fold, folder = run.settings, run.settings.folds[number], run.fold_folder(number)
    schedule = Schedule(**settings.schedule)
    training, validation, test = (
        [run.patients[p] for p in part] for part in (fold.train, fold.validation, fold.test)
    )
    task = run.task.fitted(training, settings.schedule)
    if not schedule.patience:
        validation = []
    elif not validation:
        training, validation = hold_out_validation(training, settings.seed)

    seed_torch(settings.seed, number)
    model = run.new_model(task).to(feeder.device)
    if settings.standardize:
        standardize(model, feeder, training)
    checkpoint = folder / "checkpoint.pt"
    trainer = Trainer(model, schedule, feeder, (settings.seed, number))
    history = trainer.fit(training, validation, checkpoint, report)
    if settings.format > 1:
        sample = training[:: -(-len(training) // _CASES_FOR_CALIBRATION)]
        model.task = task.calibrated(lambda: logits_of(model, feeder, sample))
    scores = model.task.scores(logits_of(model, feeder, test))
    if not scores.isfinite().all():
        raise FeatureStoreError(f"Fold {number}'s predictions are not finite. Lower --lr.")
    with written_whole(run.weights_path(number)) as partial:
        partial.write_bytes(
            save({name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()})
        )
    result = FoldResult(
        **model.task.state(), chosen=trainer.chosen, scores=scores.tolist(), history=vars(history)
    )
    write_json(folder / "result.json", result.model_dump())
    checkpoint.unlink(missing_ok=True)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """CUDA adds in a different order each time unless told not to."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with environment(CUBLAS_WORKSPACE_CONFIG=os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
