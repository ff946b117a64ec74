"""The store as users open it: a snapshot of one feature set that can also be searched."""

from .analysis import search
from .store.locations import Location
from .store.snapshot import Snapshot


class Store(Snapshot):
    """One feature set at one version. Later writes do not change it, and it is safe in threads."""

    # Each takes the store first, and so serves as a method.
    similar_slides = search.similar_slides
    search = search.search


def open_store(location: Location, feature_set: str | None = None, version: int | None = None) -> Store:
    """Open a feature set as it is now, or at an earlier `version`. The name is optional if there is one."""
    return Store(location, feature_set, version)
