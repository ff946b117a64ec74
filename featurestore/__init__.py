"""A queryable store of patch features, keyed by (slide, magnification, u, v)."""

import os

import lazy_loader

# Read as Lance is imported. It otherwise logs warnings for ordinary events, such as creating a table.
os.environ.setdefault("LANCE_LOG", "error")

# Names load on first use, so that embedding runs without Lance. `__init__.pyi` lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
