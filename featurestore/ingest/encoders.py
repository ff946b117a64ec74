"""Encoders as data, and finding their weights."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import FeatureStoreError, NotFoundError, UsageError, nearest_names

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_PREFIX = "hf-hub:"


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A patch is resized to `resize_px`, cut to its central `crop_px`, normalised, encoded and pooled."""

    architecture: str
    width: int
    hub_id: str | None = None
    hub_files: tuple[str, ...] = _WEIGHT_FILES
    arguments: dict[str, Any] = field(default_factory=dict)
    pooling: str = "model"
    resize_px: int = 224
    crop_px: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


PRESETS = {
    "resnet50": EncoderSpec(
        architecture="resnet50", hub_id="timm/resnet50.tv_in1k", pooling="stage3-mean", width=1024
    ),
    "uni": EncoderSpec(
        architecture="vit_large_patch16_224",
        hub_id="MahmoodLab/UNI",
        hub_files=("pytorch_model.bin",),
        arguments={"init_values": 1e-5, "dynamic_img_size": True},
        width=1024,
    ),
}


@dataclass(frozen=True)
class ResolvedEncoder:
    """All that a worker needs, with no network."""

    name: str
    spec: EncoderSpec
    weights: Path
    weights_sha256: str


def resolve_encoder(name: str, weights: Path | None = None) -> ResolvedEncoder:
    """A preset, a timm name, an `hf-hub:` id, or a folder with timm's config.json and weights."""
    if weights is not None and not weights.is_file():
        raise NotFoundError(f"The weights file {weights} does not exist.")
    if name in PRESETS:
        spec = PRESETS[name]
    elif name.startswith(_HUB_PREFIX):
        hub_id = name.removeprefix(_HUB_PREFIX)
        spec = replace(_describe(f"local-dir:{_download(hub_id, ('config.json',)).parent}"), hub_id=hub_id)
    elif ((folder := Path(name).resolve()) / "config.json").is_file():
        name, spec = folder.name, replace(_describe(f"local-dir:{folder}"), hub_id=None)
        weights = weights or next(
            (folder / file for file in _WEIGHT_FILES if (folder / file).is_file()), None
        )
    elif Path(name).is_file():
        raise UsageError(f"{name} is a file. Name its architecture with --encoder and give it as --weights.")
    else:
        spec = _describe(name)
    if weights is None:
        if spec.hub_id is None:
            raise NotFoundError(f"{name} has no published weights. Give a file with --weights.")
        weights = _download(spec.hub_id, spec.hub_files)
    return ResolvedEncoder(name, spec, weights.absolute(), file_sha256(weights))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe(architecture: str) -> EncoderSpec:
    """What timm knows of a model. Its centre crop is not used, as that would narrow the field of view."""
    import timm
    import torch

    if not architecture.startswith("local-dir:") and not timm.is_model(architecture):
        nearest = nearest_names(architecture, [*PRESETS, *timm.list_models()])
        raise NotFoundError(f"No encoder is called {architecture!r}. Nearest: {nearest}.")
    try:
        with torch.device("meta"):
            model: Any = timm.create_model(architecture, num_classes=0)
    except (RuntimeError, KeyError, ValueError) as error:
        raise FeatureStoreError(f"timm cannot build {architecture}: {error}") from error
    config = model.pretrained_cfg
    return EncoderSpec(
        architecture=architecture,
        width=getattr(model, "head_hidden_size", None) or model.num_features,
        hub_id=config.get("hf_hub_id"),
        hub_files=(config["hf_hub_filename"],) if config.get("hf_hub_filename") else _WEIGHT_FILES,
        resize_px=config["input_size"][-1],
        crop_px=config["input_size"][-1],
        interpolation="bicubic" if config["interpolation"] == "bicubic" else "bilinear",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def _download(hub_id: str, file_names: tuple[str, ...]) -> Path:
    """The first of these files that the repository has. The hub is contacted only if none is cached."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, pinned = hub_id.partition("@")
    revision = pinned or None
    try:
        for file_name in file_names:
            if isinstance(cached := try_to_load_from_cache(repository, file_name, revision=revision), str):
                return Path(cached)
        for file_name in file_names:
            try:
                return Path(hf_hub_download(repository, file_name, revision=revision))
            except errors.RemoteEntryNotFoundError:
                continue
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        raise FeatureStoreError(
            f"Cannot download {repository} ({str(error).strip().splitlines()[0]}). If it is gated, ask for "
            f"access at https://huggingface.co/{repository} and run `hf auth login`. Without a network, "
            "give the file with --weights."
        ) from error
    raise NotFoundError(f"{repository} has no {' or '.join(file_names)}.")
