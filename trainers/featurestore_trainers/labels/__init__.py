"""Clinical tables as people have them, read into one label a patient."""

from .patients import LabelColumns, Labels, Patient
from .reading import read_labels

__all__ = ["LabelColumns", "Labels", "Patient", "read_labels"]
