"""A user's own torch module as an encoder."""

import hashlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from ..core.errors import FeatureStoreError, UsageError
from ..system.user_code import import_from, load_named
from .presets import IMAGENET_MEAN, IMAGENET_STD, EncoderSpec


@dataclass(frozen=True)
class CustomEncoder:
    """`module` holds its weights, and maps normalised images (n, 3, size_px, size_px) to features (n, d)."""

    module: Any
    name: str | None = None
    size_px: int = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    interpolation: str = "bilinear"


@dataclass(frozen=True)
class PackedModule:
    """A module on its way to this run's workers, with the folders in which its code is found."""

    pickled: bytes
    search_path: tuple[str, ...]
    code_folder: Path | None = None

    def unpack(self) -> Any:
        sys.path.extend(folder for folder in self.search_path if folder not in sys.path)
        if self.code_folder:
            import_from(self.code_folder)
        return cloudpickle.loads(self.pickled)


def import_encoder(import_path: str) -> tuple[CustomEncoder, Path]:
    """`package.module:name` or `file.py:name`: a module or CustomEncoder, or a function that makes one."""
    import torch

    try:
        found, folder = load_named(import_path)
        made = found if isinstance(found, torch.nn.Module | CustomEncoder) else found()
    except Exception as error:  # The user's code can raise anything.
        raise FeatureStoreError(f"Cannot make an encoder from {import_path}: {error!r}") from error
    encoder = made if isinstance(made, CustomEncoder) else CustomEncoder(made)
    return replace(encoder, name=encoder.name or import_path.rpartition(":")[2]), folder


def describe_custom(
    encoder: CustomEncoder, code_folder: Path | None = None
) -> tuple[str, EncoderSpec, str, PackedModule]:
    """Its name, what it takes and gives, a hash of its layers and weights, and itself."""
    import torch

    if not isinstance(encoder.module, torch.nn.Module):
        raise UsageError(f"An encoder is a name or a torch module, not {type(encoder.module).__name__}.")
    name = encoder.name or type(encoder.module).__name__.lower()
    packed = PackedModule(
        cloudpickle.dumps(encoder.module), tuple(str(Path(each).resolve()) for each in sys.path), code_folder
    )
    module = packed.unpack().cpu().eval()
    try:
        with torch.no_grad():
            _, width = module(torch.zeros(2, 3, encoder.size_px, encoder.size_px)).shape
    except Exception as error:  # The user's code can raise anything.
        raise FeatureStoreError(
            f"{name} must map images (n, 3, {encoder.size_px}, {encoder.size_px}) to features (n, d): "
            f"{error!r}"
        ) from error
    digest = hashlib.sha256(" ".join(type(layer).__name__ for layer in module.modules()).encode())
    for key, tensor in module.state_dict().items():
        digest.update(key.encode() + tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    spec = EncoderSpec(
        architecture=name,
        library="custom",
        width=width,
        pooling="model",
        resize_px=encoder.size_px,
        crop_px=encoder.size_px,
        interpolation=encoder.interpolation,
        mean=tuple(map(float, encoder.mean)),
        std=tuple(map(float, encoder.std)),
    )
    return name, spec, digest.hexdigest(), packed
