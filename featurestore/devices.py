"""Choosing between the CPU and CUDA."""

from .errors import FeatureStoreError, UsageError


def choose_device(device: str) -> str:
    """`cpu` or `cuda`, for --device auto, cpu or cuda."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"--device is auto, cpu or cuda, not {device!r}. CUDA_VISIBLE_DEVICES picks the GPUs."
        )
    import torch

    if device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        raise FeatureStoreError("torch finds no CUDA device. Check the driver, or use --device cpu.")
    return "cpu"
