"""Encoders as data."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A patch is resized to `resize_px`, cut to its central `crop_px`, normalised, encoded and pooled.

    `positions` names how weights trained at another input size have their position table resampled.
    """

    architecture: str
    width: int
    library: Literal["timm", "transformers", "custom"] = "timm"
    hub_id: str | None = None
    hub_files: tuple[str, ...] = WEIGHT_FILES
    arguments: dict[str, Any] = field(default_factory=dict)
    swiglu: bool = False
    positions: Literal["timm", "dino"] | None = None
    pooling: str = "cls"
    resize_px: int = 224
    crop_px: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    scale: str = "20×"
    licence: str = ""
    gated: bool = False


_NC_ND = "CC-BY-NC-ND-4.0"
_HALF: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_BIOPTIMUS: dict[str, Any] = {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)}
_DINOV2 = {"img_size": 224, "init_values": 1e-5}

_VIRCHOW = EncoderSpec(
    architecture="vit_huge_patch14_224",
    hub_id="paige-ai/Virchow",
    arguments=_DINOV2 | {"mlp_ratio": 5.3375},
    swiglu=True,
    pooling="cls+mean",
    width=2560,
    interpolation="bicubic",
    licence="Apache-2.0",
    gated=True,
)
_H_OPTIMUS = EncoderSpec(
    architecture="vit_giant_patch14_reg4_dinov2",
    hub_id="bioptimus/H-optimus-0",
    arguments=_DINOV2,
    width=1536,
    licence="Apache-2.0",
    gated=True,
    **_BIOPTIMUS,
)


def _kaiko(architecture: str, width: int) -> EncoderSpec:
    hub_id = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return EncoderSpec(
        architecture=architecture,
        hub_id=hub_id,
        width=width,
        scale="5–40×",
        licence="Kaiko non-commercial",
        **_HALF,
    )


def _lunit(architecture: str) -> EncoderSpec:
    return EncoderSpec(
        architecture=architecture,
        hub_id=f"1aurent/{architecture}.lunit_dino",
        width=384,
        mean=(0.70322989, 0.53606487, 0.66096631),
        std=(0.21716536, 0.26081574, 0.20723464),
        scale="20–40×",
        licence="Lunit non-commercial",
    )


def _transformer(model_type: str, width: int, depth: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    return {"library": "transformers", "architecture": model_type, "arguments": sizes | others}


PRESETS = {
    "resnet50": EncoderSpec(
        architecture="resnet50",
        hub_id="timm/resnet50.tv_in1k",
        pooling="stage3-mean",
        width=1024,
        licence="BSD-3-Clause",
    ),
    "uni": EncoderSpec(
        architecture="vit_large_patch16_224",
        hub_id="MahmoodLab/UNI",
        hub_files=("pytorch_model.bin",),
        arguments=_DINOV2,
        width=1024,
        licence=_NC_ND,
        gated=True,
    ),
    "uni2-h": EncoderSpec(
        architecture="vit_giant_patch14_224",
        hub_id="MahmoodLab/UNI2-h",
        hub_files=("pytorch_model.bin",),
        arguments=_DINOV2
        | {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 5.33334}
        | {"no_embed_class": True, "reg_tokens": 8},
        swiglu=True,
        width=1536,
        licence=_NC_ND,
        gated=True,
    ),
    "virchow": _VIRCHOW,
    "virchow2": replace(
        _VIRCHOW,
        hub_id="paige-ai/Virchow2",
        arguments=_VIRCHOW.arguments | {"reg_tokens": 4},
        scale="5–40×",
        licence=_NC_ND,
    ),
    "h-optimus-0": _H_OPTIMUS,
    "h-optimus-1": replace(_H_OPTIMUS, hub_id="bioptimus/H-optimus-1", licence=_NC_ND),
    "h0-mini": replace(
        _H_OPTIMUS,
        architecture="vit_base_patch14_reg4_dinov2",
        hub_id="bioptimus/H0-mini",
        arguments=_DINOV2 | {"mlp_ratio": 5.33334},
        swiglu=True,
        width=768,
        interpolation="bicubic",
        licence=_NC_ND,
    ),
    "prov-gigapath": EncoderSpec(
        architecture="vit_giant_patch14_dinov2",
        hub_id="prov-gigapath/prov-gigapath",
        hub_files=("pytorch_model.bin",),
        arguments=_DINOV2 | {"patch_size": 16},
        width=1536,
        resize_px=256,
        interpolation="bicubic",
        licence="Apache-2.0, with conditions",
        gated=True,
    ),
    "phikon": EncoderSpec(
        **_transformer("vit", 768, 12, 12), hub_id="owkin/phikon", width=768, licence="Owkin non-commercial"
    ),
    "phikon-v2": EncoderSpec(
        **_transformer("dinov2", 1024, 24, 16, patch_size=16, image_size=224),
        hub_id="owkin/phikon-v2",
        width=1024,
        licence="Owkin non-commercial",
    ),
    "midnight": EncoderSpec(
        **_transformer("dinov2", 1536, 40, 24, patch_size=14, image_size=518, use_swiglu_ffn=True),
        hub_id="kaiko-ai/midnight",
        pooling="cls+mean",
        width=3072,
        scale="5–40×",
        licence="MIT",
        **_HALF,
    ),
    "kaiko-vits16": _kaiko("vit_small_patch16_224", 384),
    "kaiko-vits8": _kaiko("vit_small_patch8_224", 384),
    "kaiko-vitb16": _kaiko("vit_base_patch16_224", 768),
    "kaiko-vitb8": _kaiko("vit_base_patch8_224", 768),
    "kaiko-vitl14": replace(
        _kaiko("vit_large_patch14_reg4_dinov2", 1024), arguments=_DINOV2, positions="timm"
    ),
    "lunit-vits16": _lunit("vit_small_patch16_224"),
    "lunit-vits8": _lunit("vit_small_patch8_224"),
    "hipt-vits16": EncoderSpec(
        architecture="vit_small_patch16_224",
        arguments={"img_size": 256},
        positions="dino",
        width=384,
        resize_px=256,
        crop_px=256,
        licence="Apache-2.0 with Commons Clause",
        **_HALF,
    ),
}
