"""Fitting one model to one fold."""
