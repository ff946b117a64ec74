"""Labels, folds, loaders and trainers that read the feature store."""

import lazy_loader

# Names load on first use, so that reading labels does not wait for torch. `__init__.pyi` lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
