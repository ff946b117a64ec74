"""Every model, by the name that `fs train` takes."""

from collections.abc import Iterable

from featurestore import UsageError

from .abmil import Abmil
from .base import Model
from .clam import ClamSb
from .deepattnmisl import DeepAttnMisl
from .dsmil import Dsmil
from .gcn import GcnMil
from .hipt import SupervisedHipt
from .ht_mil import HtMil
from .linear import LinearOnMeans
from .own import OwnModel, own_model
from .paths import Paths
from .pooling import MaxPooling, MeanPooling
from .transmil import TransMil
from .zoommil import ZoomMil

MODELS: dict[str, type[Model]] = {
    "paths": Paths,
    "ht-mil": HtMil,
    "linear": LinearOnMeans,
    "mean": MeanPooling,
    "max": MaxPooling,
    "abmil": Abmil,
    "clam-sb": ClamSb,
    "transmil": TransMil,
    "dsmil": Dsmil,
    "deepattnmisl": DeepAttnMisl,
    "gcn-mil": GcnMil,
    "hipt": SupervisedHipt,
    "zoommil": ZoomMil,
}


def model_class(name: str) -> type[Model]:
    if name not in MODELS:
        raise UsageError(
            f"No model is called {name!r}. There are: {', '.join(MODELS)}. One of your own is FILE.py:NAME."
        )
    return MODELS[name]


def find_models(models: Iterable[OwnModel]) -> dict[str, type[Model]]:
    """By their names in a run. A name with a colon is code of the user's."""
    found: dict[str, type[Model]] = {}
    for model in models:
        if isinstance(model, str) and ":" not in model:
            name = model if model in MODELS else model.lower()
            kind = model_class(name)
        else:
            name, kind = own_model(model)
        if found.setdefault(name, kind) is not kind:
            raise UsageError(f"Two different models are called {name}. Rename one, or train them apart.")
    return found
