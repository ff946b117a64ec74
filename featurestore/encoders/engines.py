"""Running the network as fast as a device allows: ONNX Runtime on CPUs, half-precision torch on CUDA."""

import tempfile
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ..slides.pixels import Image
from ..system.environment import environment
from ..system.files import scratch_folder, writing_at
from .caching import cached_folder
from .resolve import ResolvedEncoder

if TYPE_CHECKING:
    from .network import PatchNetwork

Features = NDArray[np.float32]

# Small batches stay in a core's cache.
_CPU_BATCH_SIZE = 4
_CUDA_BATCH_SIZE = 128
# While one lane computes, the others measure, stack and copy their patches.
_CUDA_LANES = 3
_MAX_EXPORT_ERROR = 1e-3
_ONNX_FILE = "encoder.onnx"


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
        # ONNX Runtime reports usage unless this is set as it starts.
        with environment(ORT_DISABLE_TELEMETRY="1"):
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

        layout = getattr(network, "memory_format", torch.channels_last)
        self._network = network.to(device, memory_format=layout)  # type: ignore[call-overload]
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

    def load(self) -> "PatchNetwork":
        from .network import load_network

        return load_network(self.encoder, self.patch_size_px)

    def start(self, cores: int) -> Engine:
        if self.exports_itself and self.device == "cpu":
            with scratch_folder() as scratch:
                return plan_engine(self.encoder, self.patch_size_px, "cpu", scratch).start(cores)
        if self.onnx_path is not None:
            return OnnxEngine(self.onnx_path, cores)
        return torch_engine(self.load(), self.device, cores)


def torch_engine(network: "PatchNetwork", device: str, cores: int) -> TorchEngine:
    import torch

    if device == "cuda":
        return TorchEngine(network, "cuda", _CUDA_LANES, half=True)
    torch.set_num_threads(cores)
    return TorchEngine(network, "cpu", lanes=1, half=False)


def plan_engine(encoder: ResolvedEncoder, patch_size_px: int, device: str, scratch: Path) -> EnginePlan:
    """Prove that the weights load and, for CPUs, export them if ONNX Runtime gives torch's answer."""
    in_torch = EnginePlan(encoder, patch_size_px, device)
    if device == "cuda":
        in_torch.load()
        return in_torch
    export = partial(_export, in_torch)
    if encoder.module:  # Its code can change while its weights stay.
        with writing_at(scratch):
            export(folder := Path(tempfile.mkdtemp(dir=scratch)))
    else:
        key = repr((encoder.spec, encoder.weights_sha256, patch_size_px))
        folder = cached_folder("onnx", key, export, scratch)
    if not (folder / _ONNX_FILE).exists():
        return in_torch
    return EnginePlan(replace(encoder, module=None), patch_size_px, device, folder / _ONNX_FILE)


def _export(plan: EnginePlan, folder: Path) -> None:
    from .network import export_onnx

    network, size_px = plan.load(), plan.patch_size_px
    # Traced with two patches and tried with three, since a model can bake the batch's size in.
    probe = list(np.random.default_rng(0).integers(256, size=(3, size_px, size_px, 3), dtype=np.uint8))
    expected = TorchEngine(network, "cpu", lanes=1, half=False)(probe)
    try:
        export_onnx(network, size_px, folder / _ONNX_FILE)
        answer = OnnxEngine(folder / _ONNX_FILE, 1)(probe)
        if np.linalg.norm(answer - expected) <= _MAX_EXPORT_ERROR * np.linalg.norm(expected):
            return
    except (OSError, MemoryError):  # Passing trouble must not be cached as the model's.
        raise
    except Exception:  # Any operator may be unsupported, and the two libraries' errors share no base.
        pass
    for file in folder.iterdir():
        file.unlink()
