"""The models of a run's folds, predicting together."""

from collections.abc import Sequence

import numpy as np
import torch

from featurestore import PatchSource, SlideError, UsageError, choose_device

from ..data.loaders import Pyramid
from ..data.thinning import thinned
from ..models.base import Model, Output
from ..training.memory import check_memory
from .predictor import Predictor


class Ensemble:
    """Of all the folds, or of one. `max_patches` replaces the run's own limit."""

    def __init__(self, run: Predictor, fold: int | None, device: str, max_patches: int | None = None) -> None:
        if max_patches is not None and max_patches < 1:
            raise UsageError("--max-patches must be above 0.")
        self.device = torch.device(choose_device(device))
        self.folds = list(range(run.fold_count)) if fold is None else [fold]
        self.models: list[Model] = [run.load_model(number).to(self.device) for number in self.folds]
        self._max_patches = max_patches or run.settings.max_patches

    @torch.no_grad()
    def outputs(
        self, source: PatchSource, slides: Sequence[str], with_attention: bool = False
    ) -> list[Output]:
        first, source = self.models[0], thinned(source, self._max_patches)
        top = first.magnifications[0]
        sizes = [len(source.keys(slide, top)) for slide in slides if top in source.magnifications(slide)]
        check_memory(" with ".join(slides), sizes, type(first), source.recipe, self.device, is_training=False)
        pyramid = Pyramid.load(source, slides, top).to(self.device)
        outputs = []
        if len(pyramid.top) or first.magnifications[1:]:
            outputs = (first.explained if with_attention else first.ensemble)(self.models, pyramid)
        if not len(pyramid.top) and not any(len(seen.bags) for each in outputs for seen in each.attention):
            raise SlideError(f"No patch of {', '.join(slides)} passes the run's filter.")
        return outputs

    def scores(self, outputs: Sequence[Output]) -> np.ndarray:
        each = [
            model.task.scores(output.logits)[0] for model, output in zip(self.models, outputs, strict=True)
        ]
        return torch.stack(each).mean(0).cpu().numpy()
