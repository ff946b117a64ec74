"""Choosing between the CPU and CUDA."""

import sys
from pathlib import Path

from ..core.errors import FeatureStoreError, UsageError

# NVIDIA's driver, WSL's, AMD's and Jetson's.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/nvmap")


def count_gpus() -> int:
    # Importing torch takes seconds, which a machine without a GPU can save.
    if (
        sys.platform == "linux"
        and "torch" not in sys.modules
        and not any(Path(f).exists() for f in _GPU_DEVICE_FILES)
    ):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_device(device: str) -> str:
    """`cpu` or `cuda`, for --device auto, cpu or cuda."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(
            f"--device is auto, cpu or cuda, not {device!r}. CUDA_VISIBLE_DEVICES picks the GPUs."
        )
    if device != "cpu" and count_gpus():
        return "cuda"
    if device == "cuda":
        raise FeatureStoreError("torch finds no CUDA device. Check the driver, or use --device cpu.")
    return "cpu"
