"""The torch module from uint8 patches to features, which every device runs."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .presets import EncoderSpec
from .resolve import ResolvedEncoder
from .weights import load_model


def _stage3_mean(model: Any, images: Tensor) -> Tensor:
    stages: list[Tensor] = model.forward_intermediates(
        images, indices=[3], stop_early=True, intermediates_only=True
    )
    return stages[0].mean((2, 3))


def _tokens(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """A ViT's class token and its patch tokens, without the registers between them."""
    if hasattr(model, "forward_features"):
        tokens, prefix = model.forward_features(images), model.num_prefix_tokens
    else:
        tokens, prefix = model(images)[0], 1 + getattr(model.config, "num_register_tokens", 0)
    return tokens[:, 0], tokens[:, prefix:]


def _class_and_mean(model: Any, images: Tensor) -> Tensor:
    class_token, patch_tokens = _tokens(model, images)
    return torch.cat([class_token, patch_tokens.mean(1)], dim=1)


POOLINGS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "model": lambda model, images: model(images),
    "stage3-mean": _stage3_mean,
    "cls": lambda model, images: _tokens(model, images)[0],
    "cls+mean": _class_and_mean,
}


class PatchNetwork(nn.Module):
    resampling: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, spec: EncoderSpec, patch_size_px: int) -> None:
        super().__init__()
        self.model = model
        self.pool = POOLINGS[spec.pooling]
        # Faster, but a user's module may call `view` on what it is given.
        self.memory_format = torch.contiguous_format if spec.library == "custom" else torch.channels_last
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
            images = images.contiguous(memory_format=self.memory_format)
        return self.pool(self.model, images)


def load_network(encoder: ResolvedEncoder, patch_size_px: int) -> PatchNetwork:
    return PatchNetwork(load_model(encoder), encoder.spec, patch_size_px)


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
