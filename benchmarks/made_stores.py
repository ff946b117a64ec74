"""Stores of made-up features, through the real writer."""

import numpy as np

from featurestore import Recipe, SlideRecord, open_store
from featurestore.core.schema import patch_batch
from featurestore.store.writing import SlideUpdate, commit, create_set, write_fragment


def stage(store, slide, levels, replaces=None):
    """Write, without committing, a slide given as {magnification: (uv in Z-order, features)}."""
    record = SlideRecord(
        slide=slide,
        feature_set=store.name,
        status="done",
        magnifications=sorted(levels),
        patches=[len(levels[level][0]) for level in sorted(levels)],
        base_footprint_px=256.0,
    )
    batches = [
        patch_batch(
            store.recipe,
            np.full(len(uv), float(level)),
            uv,
            (uv * 256 * 20 / level).astype(int),
            features.astype(store.recipe.dtype),
        )
        for level, (uv, features) in levels.items()
    ]
    return SlideUpdate(record, write_fragment(store, slide, record.revision, batches), replaces)


def store_of(folder, slides, width, name="made", **recipe):
    """A store of (slide, levels) pairs, or of a dictionary of them."""
    store = create_set(folder, name, Recipe(width=width, base_magnification=20.0, **recipe))
    pairs = slides.items() if isinstance(slides, dict) else slides
    commit(folder, name, [stage(store, slide, levels) for slide, levels in pairs])
    return open_store(folder, name)
