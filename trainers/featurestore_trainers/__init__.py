"""Trainers that read the feature store."""
