"""The store as users open it: a snapshot of one feature set that can also be searched."""

from .analysis import search
from .core.errors import FeatureStoreError
from .core.schema import UNFINISHED_KEY
from .store.locations import Location
from .store.snapshot import Snapshot
from .store.tables import metadata_of


class Store(Snapshot):
    """One feature set at one version. Later writes do not change it, and it is safe in threads."""

    # Each takes the store first, and so serves as a method.
    similar_slides = search.similar_slides
    search = search.search


def open_store(location: Location, feature_set: str | None = None, version: int | None = None) -> Store:
    """Open a feature set as it is now, or at an earlier `version`. The name is optional if there is one."""
    store = Store(location, feature_set, version)
    if metadata_of(store.table, UNFINISHED_KEY):
        raise FeatureStoreError(
            f"{store.location} holds only part of an export. The same `fs export` command finishes it."
        )
    return store
