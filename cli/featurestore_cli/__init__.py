"""The `fs` command: parse, call, print."""
