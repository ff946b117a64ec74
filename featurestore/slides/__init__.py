"""From slide files to pixels."""
