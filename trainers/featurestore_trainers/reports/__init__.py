"""Heatmaps and pages on runs."""
