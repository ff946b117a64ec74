"""Which patches exist: the tissue rule, and users' outlines."""
