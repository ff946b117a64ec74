"""Running the network as fast as a device allows: ONNX Runtime on CPUs, half-precision torch on CUDA."""

import tempfile
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ..devices import choose_device
from .encoders import ResolvedEncoder
from .tiles import Image

if TYPE_CHECKING:
    from .network import PatchNetwork

Features = NDArray[np.float32]

# Small batches stay in a core's cache.
_CPU_BATCH_SIZE = 4
_CUDA_BATCH_SIZE = 128
# One lane copies while the other computes.
_CUDA_LANES = 2
_MAX_EXPORT_ERROR = 1e-3


class Engine(Protocol):
    """Called from `lanes` threads at once."""

    lanes: int
    batch_size: int
    precision: str

    def __call__(self, patches: Sequence[Image]) -> Features: ...


class OnnxEngine:
    """One single-threaded run a core, on shared weights: no core ever waits for another."""

    batch_size = _CPU_BATCH_SIZE
    precision = "float32"

    def __init__(self, path: Path, cores: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.lanes = cores

    def __call__(self, patches: Sequence[Image]) -> Features:
        return np.asarray(self._session.run(None, {"patches": np.stack(patches)})[0])


class TorchEngine:
    """On CUDA each lane has its own stream, and sends uint8 through pinned memory."""

    def __init__(self, network: "PatchNetwork", device: str, lanes: int, half: bool) -> None:
        import torch

        self._network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if device == "cuda":
            torch.cuda.synchronize()  # The lanes' streams do not wait for the one that moved the weights.
        self._device, self._half = device, half
        self._lane = threading.local()
        self.lanes = lanes
        self.batch_size = _CUDA_BATCH_SIZE if device == "cuda" else _CPU_BATCH_SIZE
        self.precision = "float16" if half else "float32"

    def __call__(self, patches: Sequence[Image]) -> Features:
        import torch

        parts, done = [], 0
        while done < len(patches):
            part = patches[done : done + self.batch_size]
            try:
                parts.append(self._run(part, self._half))
                done += len(part)
            except torch.OutOfMemoryError:
                if len(part) == 1:
                    raise
                self.batch_size = len(part) // 2
        features = np.concatenate(parts)
        if self._half:
            for overflowed in np.flatnonzero(~np.isfinite(features).all(axis=1)).tolist():
                features[overflowed] = self._run([patches[overflowed]], half=False)[0]
        return features

    def _run(self, patches: Sequence[Image], half: bool) -> Features:
        import torch

        on_cuda = self._device == "cuda"
        if on_cuda and not hasattr(self._lane, "stream"):
            self._lane.stream = torch.cuda.Stream()
        # torch reuses pinned blocks, so only the first batches allocate.
        staged = torch.empty((len(patches), *patches[0].shape), dtype=torch.uint8, pin_memory=on_cuda)
        np.stack(patches, out=staged.numpy())
        with (
            torch.cuda.stream(self._lane.stream) if on_cuda else nullcontext(),
            torch.inference_mode(),
            torch.autocast(self._device, torch.float16, enabled=half),
        ):
            return np.asarray(self._network(staged.to(self._device, non_blocking=True)).float().cpu())


@dataclass(frozen=True)
class EnginePlan:
    """How any process starts the engine. With an ONNX file it never imports torch."""

    encoder: ResolvedEncoder
    patch_size_px: int
    device: str
    onnx_path: Path | None = None
    exports_itself: bool = False

    def start(self, cores: int) -> Engine:
        if self.exports_itself and self.device == "cpu":
            with tempfile.TemporaryDirectory(prefix="fs-encoder-") as scratch:
                return plan_engine(self.encoder, self.patch_size_px, "cpu", Path(scratch)).start(cores)
        if self.onnx_path is not None:
            return OnnxEngine(self.onnx_path, cores)
        import torch

        from .network import load_network

        network = load_network(self.encoder, self.patch_size_px)
        if self.device == "cuda":
            return TorchEngine(network, "cuda", _CUDA_LANES, half=True)
        torch.set_num_threads(cores)
        return TorchEngine(network, "cpu", lanes=1, half=False)


def count_gpus(device: str) -> int:
    """The GPUs to use under --device auto, cpu or cuda."""
    import torch

    return torch.cuda.device_count() if choose_device(device) == "cuda" else 0


def plan_engine(encoder: ResolvedEncoder, patch_size_px: int, device: str, scratch: Path) -> EnginePlan:
    """Prove that the weights load and, for CPUs, export them if ONNX Runtime gives torch's answer."""
    from .network import export_onnx, load_network

    network = load_network(encoder, patch_size_px)
    in_torch = EnginePlan(encoder, patch_size_px, device)
    if device == "cuda":
        return in_torch
    exported = EnginePlan(encoder, patch_size_px, device, scratch / "encoder.onnx")
    assert exported.onnx_path is not None
    probe = list(
        np.random.default_rng(0).integers(256, size=(1, patch_size_px, patch_size_px, 3), dtype=np.uint8)
    )
    try:
        export_onnx(network, patch_size_px, exported.onnx_path)
        answer = exported.start(1)(probe)
    except Exception:  # Any operator may be unsupported, and the two libraries' errors share no base.
        return in_torch
    expected = TorchEngine(network, "cpu", lanes=1, half=False)(probe)
    agrees = np.linalg.norm(answer - expected) <= _MAX_EXPORT_ERROR * np.linalg.norm(expected)
    return exported if agrees else in_torch
