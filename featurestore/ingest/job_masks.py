"""Users' masks and regions: finding those that a command gives, and fetching those given before."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..core.errors import NotFoundError, SlideError, UsageError
from ..core.facts import MASK_KINDS
from ..core.identity import loose_id, slide_id
from ..slides.discover import SlideFile
from ..store.locations import Root, read_file
from ..store.statements import MASKS_FOLDER
from ..system.files import scratch_folder
from ..tissue.user_masks import MASK_EXTENSIONS, UserMasks
from .jobs import Job


class MaskFolder:
    """Files named after their slides, with or without `_mask`."""

    def __init__(self, where: Path) -> None:
        if not where.exists():
            raise NotFoundError(f"{where} does not exist.")
        everything = sorted(where.rglob("[!.]*")) if where.is_dir() else [where]
        self.files = [path.absolute() for path in everything if path.suffix.lower() in MASK_EXTENSIONS]
        self._by_name: dict[str, list[Path]] = {}
        for path in self.files:
            self._by_name.setdefault(loose_id(slide_id(path.stem).removesuffix("_mask")), []).append(path)

    def mask_of(self, file: SlideFile, every_id: set[str]) -> Path | None:
        """A renamed slide's mask may have its file's name, unless that is another slide's id."""
        names = {loose_id(file.slide), *{loose_id(slide_id(file.path.name))} - every_id}
        found = sorted(path for name in names for path in self._by_name.get(name, []) if path != file.path)
        if len(found) > 1:
            raise UsageError(f"Both {found[0]} and {found[1]} could be meant for {file.slide}. Keep one.")
        return found[0] if found else None


@contextmanager
def masks_of(job: Job, root: Root) -> Iterator[UserMasks]:
    """The files that this command gives, or else the store's copies of those given before."""
    paths = dict(vars(job.given_masks))
    with ExitStack() as held:
        for kind in MASK_KINDS:
            if paths[kind] is None and (name := job.facts.get(kind)):
                try:
                    data = read_file(root, f"{MASKS_FOLDER}/{Path(name).name}")
                except FileNotFoundError:
                    raise SlideError(f"The store has no copy of its {kind}. Give that again.") from None
                paths[kind] = held.enter_context(scratch_folder()) / Path(name).name
                paths[kind].write_bytes(data)
        yield UserMasks(**paths)
