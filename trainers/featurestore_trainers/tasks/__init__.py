"""What is predicted, with its loss, metrics and plots."""
