"""Every model, by the name that `fs train` takes."""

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
        raise UsageError(f"No model is called {name!r}. There are: {', '.join(MODELS)}.")
    return MODELS[name]
