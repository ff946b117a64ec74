"""Stored patches as batches of tensors."""
