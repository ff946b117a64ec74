"""Building an encoder's model, and loading its weights strictly and without running code."""

import argparse
import math
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..core.errors import FeatureStoreError
from .presets import EncoderSpec
from .resolve import ResolvedEncoder

# DINO's checkpoints, and so HIPT's, hold their training arguments and NumPy numbers beside the weights.
_NUMPY_NUMBER: Any = np.float64(0).__reduce__()[0]
_INERT_TYPES = [
    argparse.Namespace,
    np.dtype,
    np.dtypes.Float64DType,
    _NUMPY_NUMBER,
    (_NUMPY_NUMBER, "numpy.core.multiarray.scalar"),
]
_TRANSFORMER_HEADS = ("classifier.", "pooler.")


def build_model(spec: EncoderSpec) -> nn.Module:
    """With random weights."""
    if spec.library == "transformers":
        kind, config, options = _transformer(spec)
        model: nn.Module = kind(config, **options)
        return model
    import timm
    from timm.layers.mlp import SwiGLUPacked

    swiglu: dict[str, Any] = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU} if spec.swiglu else {}
    return timm.create_model(spec.architecture, num_classes=0, **spec.arguments, **swiglu)


def load_model(encoder: ResolvedEncoder) -> nn.Module:
    """Every weight must be there, and nothing else but a head."""
    if encoder.module:
        module: nn.Module = encoder.module.unpack()
        return module.cpu()
    assert encoder.weights
    state = _read_weights(encoder.weights)
    try:
        return (_load_transformer if encoder.spec.library == "transformers" else _load_timm)(
            encoder.spec, state
        )
    except (RuntimeError, KeyError, ValueError) as error:
        detail = " ".join(str(error).split())[:300]
        raise FeatureStoreError(f"{encoder.weights} does not fit {encoder.name}: {detail}") from error


def _load_timm(spec: EncoderSpec, state: dict[str, Tensor]) -> nn.Module:
    model: Any = build_model(spec)
    expected = model.state_dict()
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    classifier = model.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    if convert and expected.keys() - state.keys():
        state = convert(state, model)
    if spec.positions:
        state["pos_embed"] = _resampled_positions(state["pos_embed"], model, spec.positions)
    model.load_state_dict({k: v for k, v in state.items() if k in expected or not k.startswith(heads)})
    return model  # type: ignore[no-any-return]


def _resampled_positions(table: Tensor, model: Any, manner: str) -> Tensor:
    """What these models' own code does at every call, done once."""
    if table.shape == model.pos_embed.shape:
        return table
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    side, wanted = math.isqrt(table.shape[1] - prefix), model.patch_embed.grid_size[0]
    grid = table[:, prefix:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    sizing: dict[str, Any] = (
        {"scale_factor": (wanted + 0.1) / side} if manner == "dino" else {"size": wanted, "antialias": True}
    )
    resampled = nn.functional.interpolate(grid, mode="bicubic", **sizing)
    return torch.cat([table[:, :prefix], resampled.flatten(2).mT], dim=1)


def _transformer(spec: EncoderSpec) -> tuple[Any, Any, dict[str, Any]]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(spec.architecture, **spec.arguments)
    options = {"add_pooling_layer": False} if spec.architecture == "vit" else {}
    return transformers.MODEL_MAPPING[type(config)], config, options


def _load_transformer(spec: EncoderSpec, state: dict[str, Tensor]) -> nn.Module:
    kind, config, options = _transformer(spec)
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True, **options
    )
    spare = [key for key in report["unexpected_keys"] if not any(head in key for head in _TRANSFORMER_HEADS)]
    if report["missing_keys"] or spare:
        raise KeyError(f"missing {sorted(report['missing_keys'])}, unexpected {sorted(spare)}")
    return model  # type: ignore[no-any-return]


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_INERT_TYPES):
            state = torch.load(path, map_location="cpu", weights_only=True)
        if "teacher" in state:
            return {
                name.split("backbone.")[-1].removeprefix("module."): v for name, v in state["teacher"].items()
            }
        state = state.get("state_dict", state.get("model", state))
        return {name.removeprefix("module."): value for name, value in state.items()}
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
        LookupError,
        TypeError,
    ) as error:
        raise FeatureStoreError(
            f"{path} is not a plain file of weights. It may be cut short, a Git LFS pointer, or a pickled "
            "program, which is never loaded."
        ) from error
