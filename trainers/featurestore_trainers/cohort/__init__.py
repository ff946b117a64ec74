"""Who is studied: labels, their slides, and folds."""
