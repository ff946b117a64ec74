import sys
from pathlib import Path

import numpy as np

from featurestore.grid import z_sorted

FS = str(Path(sys.executable).with_name("fs"))


def random_levels(rng, width, patches=40, side=12, magnifications=(5.0, 10.0, 20.0)):
    """Nested random keys with random features."""
    finest = rng.integers(side, size=(patches, 2))
    keys = {level: z_sorted(finest // round(max(magnifications) / level)) for level in magnifications}
    return {
        level: (uv, rng.standard_normal((len(uv), width)).astype(np.float16)) for level, uv in keys.items()
    }


def cosines(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
