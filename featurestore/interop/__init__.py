"""Other tools' feature files, in and out."""

from .exporting import export_features
from .importing import import_features

__all__ = ["export_features", "import_features"]
