"""The distribution in infra/reader, which has the same code and only the libraries that reading needs."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import bags_store, refused, succeeded

ROOT = Path(__file__).parents[1]
FULL, READER = (
    tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "infra/reader")
)
# A module that is None in sys.modules can be neither imported nor found.
HIDE = "import json, sys; sys.modules.update(dict.fromkeys(json.loads(sys.argv.pop(1))))\n"
COMMAND = "from featurestore_cli.main import main; main()"
READ = """
from featurestore import open_store
from featurestore_cli.main import app

store = open_store(sys.argv[1])
bag = store.read("a", 20)
assert bag.features.shape == (len(store.keys("a", 20)), 6)
assert sum(batch.num_rows for batch in store.scan()) == store.patch_counts()[20]
assert store.search(bag.features[0], 1)["slide"].to_pylist() == ["a"]
for command in (["status", "--slides"], ["query", "a", "-o", "a.parquet"], ["search", "a"], ["verify"]):
    assert not app([*command, "--store", sys.argv[1]], standalone_mode=False)
app(["--help"])
"""


def installed_with(requirements):
    found, waiting = set(), [(line, "") for line in requirements]
    while waiting:
        line, asked_extra = waiting.pop()
        needed = Requirement(line)
        if needed.marker and not needed.marker.evaluate({"extra": asked_extra}):
            continue
        for extra in ("", *needed.extras):
            if (key := (canonicalize_name(needed.name), extra)) not in found:
                found.add(key)
                waiting += [(each, extra) for each in requires(needed.name) or ()]
    return {name for name, _ in found}


@pytest.fixture(scope="module")
def as_reader(tmp_path_factory):
    """Run Python code that can import only what the reader installs."""
    kept = installed_with(READER["project"]["dependencies"]) | {"wsi-featurestore"}
    hidden = [
        module
        for module, owners in packages_distributions().items()
        if kept.isdisjoint(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    ]
    assert {"torch", "ray", "timm", "openslide", "cv2", "pandas"} <= set(hidden)
    folder = tmp_path_factory.mktemp("reader")

    def run(code, *arguments):
        command = [sys.executable, "-c", HIDE + code, json.dumps(hidden), *map(str, arguments)]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)

    return run


def test_the_reader_has_the_same_code_commands_and_bounds():
    assert set(READER["project"]["dependencies"]) < set(FULL["project"]["dependencies"])
    for key in ("requires-python", "scripts", "license"):
        assert READER["project"][key] == FULL["project"][key]
    full, reader = (each["tool"]["hatch"]["build"]["targets"]["wheel"] for each in (FULL, READER))
    assert reader["force-include"] == {f"../../{path}": Path(path).name for path in full["packages"]}


def test_reading_needs_only_the_readers_libraries(as_reader, tmp_path):
    bags_store(tmp_path / "store", ["a", "b"])
    assert "Usage:" in succeeded(as_reader(READ, tmp_path / "store")).stdout


def test_a_command_that_needs_more_says_to_install_the_full_package(as_reader, tmp_path):
    (tmp_path / "slide.svs").touch()
    refused(as_reader(COMMAND, "ingest", tmp_path / "slide.svs"), "Install the full package", status=(1,))
