"""The manual's commands and code, run with a tiny encoder in place of each preset, and what they give."""

import doctest
import json
import os
import re
import runpy
import shutil
import subprocess
import tomllib
from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest

import doc_files
from featurestore import PRESETS, feature_matrix, list_sets, open_store
from featurestore.encoders import resolve as encoders
from featurestore_trainers import MODELS
from helpers import read_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run the demo, Slurm and S3 for real.
RECORDER = """
fs() { [[ $1 == demo || $* == *s3://* ]] || { printf '%s\\0' "$@"; echo; }; }
make() { :; }; sbatch() { :; }; gdc-client() { :; }; python() { test -f "$ROOT/$1"; }
set -eu
"""
# These pages go on from a first `fs ingest`. The others start without a store.
WITH_A_STORE = ("query", "search", "training", "slides", "import-export", "python", "outputs")
# Where the reader is told to save a block, by its language.
SAVED_AS = {"csv": "slides.csv", "toml": "study.toml"}
# The section of docs/outputs.md for each command's CSV file.
CSV_SECTIONS = {
    "predict": "Predictions",
    "compare": "Comparison",
    "search": "Search hits",
    "labels": "Clean labels",
}
PACKAGES = ("featurestore", "trainers/featurestore_trainers")


def blocks(page):
    """The language and text of each, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.S | re.M)


def documented_names():
    """By section of docs/outputs.md, the names in the first column of its table."""
    sections = re.split(r"^## (.*)\n", (ROOT / "docs/outputs.md").read_text(), flags=re.M)[1:]
    return {
        title: set(re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (.*?) \|", text, re.M))))
        for title, text in zip(sections[::2], sections[1::2], strict=True)
    }


class Outputs:
    """Opens what each command has written, and notes its names under their section of docs/outputs.md."""

    def __init__(self):
        self.names = defaultdict(set)

    def check(self, arguments, printed):
        def option(*flags):
            return next((arguments[n + 1] for n, word in enumerate(arguments) if word in flags), None)

        command, store = arguments[0], option("--store") or "fs-store"
        output = Path(option("-o", "--out") or "fs-report")
        if "--json" in arguments:
            assert json.loads(printed)
        if command in ("ingest", "import") and "--dry-run" not in arguments:
            sets = [open_store(store, name) for name in list_sets(store)]
            assert sets and all(len(each) == len(each.records) > 0 for each in sets)
        elif command == "train":
            runs = [path.parent for path in output.glob("**/run.json")]
            assert len(runs) == next(n for n, word in enumerate(arguments[1:]) if word.startswith("-"))
            for run in runs:
                self.run(run)
        elif command == "heatmap":
            self.heatmap(Path(arguments[1], "heatmaps", f"{arguments[2]}.png"))
        elif command == "report":
            assert "<img" in (output / "index.html").read_text()
            if arguments[1:] == [] or arguments[1].startswith("-"):
                rows = self.table("Cohort table", output / "slides.csv")
                assert sorted(row["slide"] for row in rows) == list(open_store(store))
        elif command == "export":
            assert any(Path(arguments[1]).iterdir())
            for path in Path(arguments[1]).glob("*.parquet"):
                self.patches(path, open_store(store, option("--set")), path.stem)
        elif command == "query" and option("-o"):
            self.patches(output, open_store(store), arguments[1], option("--images"))
        else:
            for path in (Path(arguments[n + 1]) for n, word in enumerate(arguments) if word == "-o"):
                self.file(command, path)

    def file(self, command, path):
        if path.suffix == ".png":
            assert np.ptp(PIL.Image.open(path).convert("L"))
        elif path.suffix == ".md":
            assert path.read_text().startswith("| run")
        elif command == "predict":
            self.predictions(path)
        else:
            rows = self.table(CSV_SECTIONS[command], path)
            ranked = [float(row[name]) for row in rows for name in ("score", "mean") if name in row]
            assert ranked == sorted(ranked, reverse=True)

    def table(self, section, path):
        rows = read_rows(path)
        assert rows, path
        self.names[section] |= {re.sub(r"^p_.*", "p_CLASS", name) for name in rows[0]}
        return rows

    def predictions(self, path):
        for row in (rows := self.table("Predictions", path)):
            if chances := {name[2:]: float(value) for name, value in row.items() if name.startswith("p_")}:
                assert sum(chances.values()) == pytest.approx(1)
                assert chances[row["prediction"]] == max(chances.values())
            else:
                assert np.isfinite(float(row["risk"]))
        return rows

    def run(self, folder):
        names = (path.name + "/" * path.is_dir() for path in folder.iterdir())
        self.names["A run's folder"] |= {re.sub(r"fold-\d+", "fold-K", name) for name in names}
        self.names["Metrics"] |= (metrics := json.loads((folder / "metrics.json").read_text())).keys()
        predicted = [(row["fold"], row["patient"]) for row in self.predictions(folder / "predictions.csv")]
        roles = self.table("Folds", folder / "folds.csv")
        assert predicted == [(row["fold"], row["patient"]) for row in roles if row["role"] == "test"]
        assert metrics["cases"] == len(predicted)

    def heatmap(self, picture):
        self.file("heatmap", picture)
        detections = json.loads(picture.with_suffix(".geojson").read_text())["features"]
        assert detections
        for measured in (each["properties"]["measurements"] for each in detections):
            self.names["Heatmap"] |= measured.keys()
            assert 0 <= measured["heat"] <= 1

    def patches(self, path, store, slide, images=None):
        if path.suffix == ".parquet":
            self.names["Patches"] |= set((rows := pq.read_table(path)).column_names)
            features, levels = feature_matrix(rows), store.magnifications(slide)
        else:
            self.names["Patches as arrays"] |= set(arrays := dict(np.load(path)))
            features, levels = arrays["features"], [20]
        assert np.array_equal(features, np.concatenate([store.read(slide, m).features for m in levels]))
        if images:
            expected = {f"{slide}_{m:g}x_{u}_{v}.png" for m in levels for u, v in store.keys(slide, m)}
            assert {each.name for each in Path(images).iterdir()} == expected


@pytest.fixture(scope="module")
def prepared(ingest, tiny_encoder, tmp_path_factory):
    folder, tiny = tmp_path_factory.mktemp("docs"), encoders.resolve_encoder(tiny_encoder)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(
            encoders,
            "_look_up",
            lambda name: (name, tiny.spec, Path(tiny_encoder)) if name in PRESETS else 1 / 0,
        )
        doc_files.write_slides(folder)
        doc_files.write_tables(folder)
        ingest(folder / "fs-demo/slides", folder / "fs-demo/store", encoder="resnet50")
        ingest(folder / "tcga-brca", folder / "fs-store", encoder="resnet50")
        doc_files.write_other_tools_files(folder)
        yield folder


def run_commands(script, fs, outputs):
    """Returns what they print."""
    variables = {**os.environ, "SLIDE": doc_files.SLIDES[0], "SHARED": "shared", "ROOT": str(ROOT)}
    recorded = subprocess.check_output(["bash", "-c", RECORDER + script], env=variables, text=True)
    printed = ""
    for arguments in (line.split("\0")[:-1] for line in recorded.splitlines()):
        if arguments[0] == "train":
            arguments += ["--epochs", "1", *(() if "--splits" in arguments else ("--folds", "2"))]
        ended = fs(*arguments)
        assert ended.returncode == 0, (arguments, ended.stdout, ended.stderr)
        outputs.check(arguments, ended.stdout)
        printed += ended.stdout
    return printed


def follow(page, fs, outputs):
    """A `text` block is what the block before it prints, with ... for anything."""
    namespace, printed = {"__name__": "__main__"}, ""
    for language, text in blocks(page):
        if language == "sh":
            printed = run_commands(text, fs, outputs)
        elif language == "python":
            with redirect_stdout(StringIO()) as stdout:
                exec(text, namespace)
            printed = stdout.getvalue()
            if "class Net(" in text:
                Path("my_models.py").write_text(text)
        elif language == "text":
            assert doctest.OutputChecker().check_output(text, printed, doctest.ELLIPSIS), printed
        elif language in SAVED_AS:
            Path(SAVED_AS[language]).write_text(text)


def test_every_command_and_example_gives_what_the_manual_says(prepared, fs, monkeypatch, tmp_path, subtests):
    outputs = Outputs()
    for page in PAGES:
        ignored = shutil.ignore_patterns(*["fs-store"] * (page.stem not in WITH_A_STORE))
        monkeypatch.chdir(shutil.copytree(prepared, tmp_path / page.stem, ignore=ignored))
        with subtests.test(page.name):
            follow(page, fs, outputs)
    assert outputs.names == documented_names()


def test_the_api_reference_is_up_to_date():
    rendered = runpy.run_path(str(ROOT / "infra/api_reference.py"))["render"]()
    assert (ROOT / "docs/api.md").read_text() == rendered, "Run `python infra/api_reference.py`."


def test_the_layout_lists_every_folder_in_the_order_of_its_layer():
    listed = re.findall(r"^\| `(\S+?)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = {each["containers"][0]: each["layers"] for each in contracts if "containers" in each}
    for package in PACKAGES:
        own = [Path(path).name for path in listed if str(Path(path).parent) == package]
        assert own == layers[Path(package).name][::-1]
        assert {path.parent.name for path in (ROOT / package).glob("*/*.py")} <= set(own)
    with_code = {path.parts[len(ROOT.parts)] for glob in ("*/*.py", "*/*/*.py") for path in ROOT.glob(glob)}
    assert {name for name in with_code if not name.startswith(".")} <= {p.split("/")[0] for p in listed}


def test_the_manual_names_every_page_and_model():
    readme, training = (ROOT / "README.md").read_text(), (ROOT / "docs/training.md").read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
    assert [name for name in MODELS if f"`{name}`" not in training] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_exists(page):
    source = r"(?<![\w/-])(?:\./)?((?:featurestore|trainers|cli|tests|benchmarks|infra|docs|\.ci)/[\w./-]*)"
    named = [path.rstrip(".") for path in re.findall(source, page.read_text())]
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
