"""From an encoder's name to a running network."""
