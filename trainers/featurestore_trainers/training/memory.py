"""Whether a bag fits in memory, known before it is read."""

from collections.abc import Sequence

import numpy as np
import torch

from featurestore import Recipe, SlideError, available_memory_bytes

from ..models.base import Model

_NEVER_CHECKED_BYTES = 1 << 29
_WORTH_SAYING_BYTES = 4 << 30
# Without gradients, a layer's output is freed once the next has read it.
_PREDICTING_SHARE = 0.4


def check_memory(
    name: str,
    slide_sizes: Sequence[int],
    model: type[Model],
    recipe: Recipe,
    device: torch.device,
    is_training: bool,
) -> str | None:
    """Refuse a case whose slides, of these many patches, would not fit. Describe one that takes much."""
    # A bag is held as stored, beside the next one, and widened to float32.
    feature_bytes = recipe.width * (2 * np.dtype(recipe.dtype).itemsize + 4)
    patch_bytes = feature_bytes + model.activation_bytes_per_patch * (1 if is_training else _PREDICTING_SHARE)
    needed = sum(slide_sizes) * patch_bytes
    if needed < _NEVER_CHECKED_BYTES:
        return None
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        free = available_memory_bytes()
    size = f"{name} has {sum(slide_sizes):,} patches, which need about {needed / 1e9:.1f} GB of memory"
    if needed > free:
        fitting = max(1000, int(round(0.7 * free / patch_bytes / len(slide_sizes), -3)))
        raise SlideError(
            f"{size}, and {free / 1e9:.1f} GB is free. Give --max-patches {fitting} to read an even sample "
            "of each large slide, or use a lower level."
        )
    return f"{size}. --max-patches bounds that" if needed > _WORTH_SAYING_BYTES else None
