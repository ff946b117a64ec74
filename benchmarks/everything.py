"""Every benchmark that runs on a CPU, one after another. It takes some hours on two cores."""

import subprocess
import sys
from pathlib import Path

SCRIPTS = (
    "ingest",
    "slides",
    "reads",
    "commands",
    "search",
    "epochs",
    "training",
    "scale",
    "planted",
    "cohorts",
)

if __name__ == "__main__":
    failed = [
        name
        for name in sys.argv[1:] or SCRIPTS
        if subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py")])
    ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
