"""From an encoder's name to its description and weights."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import FeatureStoreError, NotFoundError, UsageError, nearest_names
from ..system.files import scratch_folder
from .caching import cached_folder
from .custom import CustomEncoder, PackedModule, describe_custom, import_encoder
from .hub import download
from .presets import IMAGENET_MEAN, IMAGENET_STD, PRESETS, WEIGHT_FILES, EncoderSpec

_HUB_PREFIX = "hf-hub:"
_TRANSFORMER_TYPES = ("vit", "dinov2", "dinov2_with_registers")


@dataclass(frozen=True)
class ResolvedEncoder:
    """All that a worker needs, with no network: a file of weights, or a user's module."""

    name: str
    spec: EncoderSpec
    weights: Path | None
    weights_sha256: str
    module: PackedModule | None = None


def is_import_path(name: str) -> bool:
    return not name.startswith(_HUB_PREFIX) and bool(re.search(r":[\w.]+$", name)) and not Path(name).exists()


def resolve_encoder(encoder: Any, weights: Path | None = None) -> ResolvedEncoder:
    """A preset, a timm name, an `hf-hub:` id, a model's folder, an import path, or a torch module."""
    if weights is not None and not weights.is_file():
        raise NotFoundError(f"The weights file {weights} does not exist.")
    encoder = str(encoder) if isinstance(encoder, Path) else encoder
    if not isinstance(encoder, str) or is_import_path(encoder):
        if weights is not None:
            raise UsageError("A module of your own loads its own weights, so it does not go with --weights.")
        own, code_folder = import_encoder(encoder) if isinstance(encoder, str) else (encoder, None)
        name, spec, sha256, module = describe_custom(
            own if isinstance(own, CustomEncoder) else CustomEncoder(own), code_folder
        )
        return ResolvedEncoder(name, spec, None, sha256, module)
    name, spec, folder = _look_up(encoder)
    if weights is None and folder:
        weights = next((folder / file for file in WEIGHT_FILES if (folder / file).is_file()), None)
    if weights is None:
        if spec.hub_id is None:
            raise NotFoundError(f"{name}'s weights are not on the hub. Give their file with --weights.")
        weights = download(spec.hub_id, spec.hub_files, spec.gated)
        if spec.library == "transformers":
            download(spec.hub_id, ("config.json",))
    if spec.library == "transformers" and (beside := weights.with_name("config.json")).is_file():
        config = _read_config(beside)
        if config.get("model_type") == spec.architecture:
            spec = replace(spec, arguments=_plain_settings(config))
    return ResolvedEncoder(name, spec, weights.absolute(), file_sha256(weights))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _look_up(name: str) -> tuple[str, EncoderSpec, Path | None]:
    """The encoder's name and description, and its folder if it is a local one."""
    if name.lower() in PRESETS:
        return name.lower(), PRESETS[name.lower()], None
    if name.startswith(_HUB_PREFIX):
        hub_id = name.removeprefix(_HUB_PREFIX)
        # The hub's config leaves out how these pool, and some of their layers.
        for preset, spec in PRESETS.items():
            if spec.gated and str(spec.hub_id).lower() == hub_id.lower():
                return preset, spec, None
        config_file = download(hub_id, ("config.json",))
        if _read_config(config_file).get("model_type") in _TRANSFORMER_TYPES:
            download(hub_id, ("preprocessor_config.json",))
        return name, replace(_describe_folder(config_file.parent), hub_id=hub_id), None
    if ((folder := Path(name).resolve()) / "config.json").is_file():
        return folder.name, replace(_describe_folder(folder), hub_id=None), folder
    if Path(name).is_file():
        raise UsageError(f"{name} is a file. Name its architecture with --encoder and give it as --weights.")
    return name, _describe_timm(name, ""), None


def _describe_folder(folder: Path) -> EncoderSpec:
    config = _read_config(folder / "config.json")
    if "architecture" in config:
        return _describe_timm(f"local-dir:{folder}", repr(config))
    if config.get("model_type") not in _TRANSFORMER_TYPES or "auto_map" in config:
        raise FeatureStoreError(
            f"{folder} holds neither a timm model nor a plain ViT or DINOv2 of transformers. Load it in a "
            "function of your own, and give --encoder FILE.py:FUNCTION."
        )
    preparing = _read_config(folder / "preprocessor_config.json")
    size_px = config.get("image_size", 224) if config["model_type"] == "vit" else 224
    return EncoderSpec(
        architecture=config["model_type"],
        library="transformers",
        arguments=_plain_settings(config),
        width=config.get("hidden_size", 768),
        resize_px=size_px,
        crop_px=size_px,
        interpolation="bicubic" if preparing.get("resample") == 3 else "bilinear",
        mean=tuple(preparing.get("image_mean", IMAGENET_MEAN)),
        std=tuple(preparing.get("image_std", IMAGENET_STD)),
    )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, FileNotFoundError) as error:
        raise FeatureStoreError(f"{path} is missing or damaged: {error}") from error


def _plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Numbers and the activation only, since other settings can name code to download."""
    return {
        key: value for key, value in config.items() if isinstance(value, int | float) or key == "hidden_act"
    }


def _describe_timm(architecture: str, config: str) -> EncoderSpec:
    """Cached, since importing timm takes longer than an ingest that has nothing to do."""

    def describe(folder: Path) -> None:
        (folder / "spec.json").write_text(json.dumps(asdict(_ask_timm(architecture))))

    with scratch_folder() as scratch:
        folder = cached_folder("specs", architecture + config, describe, scratch)
        values = _read_config(folder / "spec.json")
    values.update({name: tuple(values[name]) for name in ("hub_files", "mean", "std")})
    return EncoderSpec(**values)


def _ask_timm(architecture: str) -> EncoderSpec:
    """timm's centre crop is not used, as that would narrow the field of view."""
    import timm
    import torch

    if not architecture.startswith("local-dir:") and not timm.is_model(architecture):
        nearest = nearest_names(architecture, [*PRESETS, *timm.list_models()])
        raise NotFoundError(f"No encoder is called {architecture!r}. Nearest: {nearest}. See `fs encoders`.")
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
        hub_files=(config["hf_hub_filename"],) if config.get("hf_hub_filename") else WEIGHT_FILES,
        pooling="model",
        resize_px=config["input_size"][-1],
        crop_px=config["input_size"][-1],
        interpolation="bicubic" if config["interpolation"] == "bicubic" else "bilinear",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
