"""A user's own torch module, from one bag to its logits, as a model."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Self

import torch
from pydantic import create_model
from torch import Tensor, nn

from featurestore import FeatureStoreError, UsageError, load_named

from ..data.loaders import Pyramid
from .base import Attention, Model, Output
from .schedules import Settings

OwnModel = str | type[nn.Module]
"""A class, or FILE.py:NAME or package.module:NAME."""


class PlainModule(Model):
    """Calls the user's module on one case at a time."""

    module_class: ClassVar[type[nn.Module]]

    def build(self, width: int, outputs: int) -> None:
        self.module = self.module_class(width, outputs, **self.options.model_dump())

    def forward(self, pyramid: Pyramid) -> Output:
        return self._output(pyramid, self.inputs(pyramid.top))

    @classmethod
    def explained(cls, models: Sequence[Self], pyramid: Pyramid) -> list[Output]:
        """Without attention, a patch's weight is the size of its gradient times its features."""
        outputs = []
        for model in models:
            if not (output := model(pyramid)).attention:
                with torch.enable_grad():
                    features = model.inputs(pyramid.top).requires_grad_()
                    scores = model.task.scores(model._output(pyramid, features).logits)
                    (gradient,) = torch.autograd.grad(scores.amax(1).sum(), features)
                weights = (gradient * features.detach()).sum(1).abs()
                output = Output(output.logits, [Attention(pyramid.top, weights)])
            outputs.append(output)
        return outputs

    def _output(self, pyramid: Pyramid, features: Tensor) -> Output:
        bags, logits, weights = pyramid.top, [], []
        sizes = bags.segments.sizes.tolist()
        for own, uv in zip(features.split(sizes), bags.uv.split(sizes), strict=True):
            result = self.module(own, uv=uv) if self.needs_coordinates else self.module(own)
            own_logits, attention = result if isinstance(result, tuple) else (result, None)
            self._require_size(own_logits, self.task.outputs, "logits, one for each output")
            logits.append(own_logits.reshape(-1))
            if attention is not None:
                self._require_size(attention, len(own), "attention weights, one for each patch")
                weights.append(attention.reshape(-1))
        return Output(torch.stack(logits), [Attention(bags, torch.cat(weights))] if weights else [])

    def _require_size(self, values: Tensor, count: int, what: str) -> None:
        if values.numel() != count:
            name = self.module_class.__name__
            raise FeatureStoreError(
                f"{name} must return {count} {what}, and gave the shape {tuple(values.shape)}."
            )


def own_model(model: OwnModel) -> tuple[str, type[Model]]:
    """Its name in a run, and its class as the training loop takes it."""
    found: Any = model
    if isinstance(model, str):
        try:
            found = load_named(model)[0]
        except Exception as error:  # The user's code can raise anything.
            raise FeatureStoreError(f"Cannot load the model {model}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        shown = model if isinstance(model, str) else f"this {type(model).__name__}"
        raise UsageError(
            f"A model is a name or a subclass of torch.nn.Module, and {shown} is neither. Give the class "
            "rather than an instance, since each fold builds its own."
        )
    own: Any = found
    return own.__name__, own if issubclass(own, Model) else _adapted(own)


@cache
def _adapted(module_class: type[nn.Module]) -> type[Model]:
    """The constructor's further parameters become options, of their defaults' types."""
    every = inspect.signature(module_class).parameters.values()
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if len(named) < 2 or any(each.default is each.empty for each in named[2:]):
        raise UsageError(
            f"{module_class.__name__} must be built as {module_class.__name__}(width, outputs), and "
            "any further "
            "parameters must have defaults."
        )
    plain = [each for each in named[2:] if isinstance(each.default, bool | int | float | str)]
    options: dict[str, Any] = {each.name: (type(each.default), each.default) for each in plain}
    attributes = {
        "__doc__": module_class.__doc__,
        "module_class": module_class,
        "Options": create_model("Options", __base__=Settings, **options),
        "needs_coordinates": "uv" in inspect.signature(module_class.forward).parameters,
    }
    return type(module_class.__name__, (PlainModule,), attributes)
