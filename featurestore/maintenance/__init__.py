"""Looking after a store: verify, repair and gc."""
