"""The torch module from uint8 patches to features, which every device runs."""

import pickle
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import FeatureStoreError
from .encoders import EncoderSpec, ResolvedEncoder


def _stage3_mean(model: Any, images: Tensor) -> Tensor:
    stages: list[Tensor] = model.forward_intermediates(
        images, indices=[3], stop_early=True, intermediates_only=True
    )
    return stages[0].mean((2, 3))


POOLINGS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "model": lambda model, images: model(images),
    "stage3-mean": _stage3_mean,
}


class PatchNetwork(nn.Module):
    resampling: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, patch_size_px: int) -> None:
        """With random weights; see `load_network`."""
        super().__init__()
        self.model = timm.create_model(spec.architecture, num_classes=0, **spec.arguments)
        self._pool = POOLINGS[spec.pooling]
        # Resizing is linear and separable. As a matrix it exports to ONNX, which the antialiased op does not.
        resized_identity = nn.functional.interpolate(
            torch.eye(patch_size_px)[None, None],
            (spec.resize_px, patch_size_px),
            mode=spec.interpolation,
            antialias=True,
        )[0, 0]
        margin = (spec.resize_px - spec.crop_px) // 2
        self.register_buffer("resampling", resized_identity[margin : margin + spec.crop_px].contiguous())
        self.register_buffer("mean", 255 * torch.tensor(spec.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(spec.std).view(3, 1, 1))
        self.eval()

    def forward(self, patches: Tensor) -> Tensor:
        """(n, size, size, 3) uint8 to (n, width)."""
        with torch.autocast(patches.device.type, enabled=False):
            images = self.resampling @ (patches.permute(0, 3, 1, 2).float() @ self.resampling.T)
            images = (images.clamp(0, 255) - self.mean) / self.std
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            images = images.contiguous(memory_format=torch.channels_last)
        return self._pool(self.model, images)


def load_network(encoder: ResolvedEncoder, patch_size_px: int) -> PatchNetwork:
    """Every weight must be there, and nothing else but a classifier."""
    network = PatchNetwork(encoder.spec, patch_size_px)
    model: Any = network.model
    state = _read_weights(encoder.weights)
    expected = model.state_dict()
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    classifier = model.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    try:
        if convert and expected.keys() - state.keys():
            state = convert(state, model)
        model.load_state_dict({k: v for k, v in state.items() if k in expected or not k.startswith(heads)})
    except (RuntimeError, KeyError) as error:
        detail = " ".join(str(error).split())[:300]
        raise FeatureStoreError(f"{encoder.weights} does not fit {encoder.name}: {detail}") from error
    return network


def export_onnx(network: PatchNetwork, patch_size_px: int, path: Path) -> None:
    example = torch.zeros(2, patch_size_px, patch_size_px, 3, dtype=torch.uint8)
    # The tracing exporter is deprecated and says so, but takes a second where its successor takes many.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network,
            (example,),
            str(path),
            dynamo=False,
            input_names=["patches"],
            dynamic_axes={"patches": {0: "n"}},
        )


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state.get("model", state))
        return {name.removeprefix("module."): value for name, value in state.items()}
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
        LookupError,
    ) as error:
        raise FeatureStoreError(
            f"{path} is not a plain file of weights. It may be cut short, a Git LFS pointer, or a pickled "
            "program, which is never loaded."
        ) from error
