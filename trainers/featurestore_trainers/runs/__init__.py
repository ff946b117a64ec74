"""A run's folder: making it, predicting from it and comparing it."""
