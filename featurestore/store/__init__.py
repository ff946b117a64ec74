"""The only code that reads or commits Lance tables."""

import os

from ..system.environment import environment

# Read as Lance is imported. It otherwise logs warnings for ordinary events, such as creating a table.
with environment(LANCE_LOG=os.environ.get("LANCE_LOG", "error")):
    import lance as lance
