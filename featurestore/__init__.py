"""A queryable store of patch features, keyed by (slide, magnification, u, v)."""

import lazy_loader

# Names load on first use, so that embedding runs without Lance. `__init__.pyi` lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0.dev0"
