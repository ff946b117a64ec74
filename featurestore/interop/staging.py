"""An export's files, which appear only once all are written."""

import json
import shutil
from pathlib import Path

from ..system.files import writing_at

UNFINISHED_FILE = "UNFINISHED-EXPORT.txt"
_STAGE, _LOG = ".unfinished", ".done"


class Staging:
    """Slides are written in a hidden `folder`. Those `done` by an earlier try at this `request` stay."""

    def __init__(self, root: Path, request: str) -> None:
        self._root, self.folder = root, root / _STAGE
        if unfinished_request(root) != request:
            shutil.rmtree(self.folder, ignore_errors=True)
        with writing_at(root):
            root.mkdir(parents=True, exist_ok=True)
            advice = "This export was interrupted. The same `fs export` command finishes it."
            (root / UNFINISHED_FILE).write_text(f"{request}\n{advice}\n")
            self.folder.mkdir(exist_ok=True)
            (self.folder / _LOG).touch()
        # A line that a kill cut short names no slide, and so that slide is written again.
        self.done = set((self.folder / _LOG).read_text().splitlines())

    def has(self, slide: str) -> bool:
        return json.dumps(slide) in self.done

    def add(self, slide: str) -> None:
        with writing_at(self.folder), (self.folder / _LOG).open("a") as log:
            log.write(f"\n{json.dumps(slide)}")

    def discard_if_empty(self) -> None:
        if not (self.folder / _LOG).read_text():
            self._discard()

    def finish(self) -> None:
        with writing_at(self._root):
            for path in self.folder.rglob("*"):
                if path.is_file() and path.name != _LOG and path.suffix != ".partial":
                    target = self._root / path.relative_to(self.folder)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(target)
            self._discard()

    def _discard(self) -> None:
        shutil.rmtree(self.folder)
        (self._root / UNFINISHED_FILE).unlink()


def unfinished_request(root: Path) -> str | None:
    path = root / UNFINISHED_FILE
    return path.read_text().partition("\n")[0] if path.is_file() else None
