"""The manual's commands and code, run with a tiny encoder in place of each preset, and one epoch."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import doc_files
from featurestore import PRESETS
from featurestore.encoders import resolve as encoders

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run the demo, Slurm and S3 for real.
RECORDER = """
fs() { [[ $1 == demo || $* == *s3://* ]] || { printf '%s\\0' "$@"; echo; }; }
make() { :; }; sbatch() { :; }; gdc-client() { :; }; python() { test -f "$ROOT/$1"; }
set -eu
"""
# These pages go on from a first `fs ingest`. The others start without a store.
WITH_A_STORE = ("query.md", "search.md", "training.md", "slides.md", "import-export.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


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


def test_every_command_and_example_runs(prepared, fs, monkeypatch, tmp_path, subtests):
    for page in PAGES:
        ignored = shutil.ignore_patterns(*["fs-store"] * (page.name not in WITH_A_STORE))
        monkeypatch.chdir(shutil.copytree(prepared, tmp_path / page.stem, ignore=ignored))
        Path("slides.csv").write_text("".join(blocks(page, "csv")))
        variables = {**os.environ, "SLIDE": doc_files.SLIDES[0], "SHARED": "shared", "ROOT": str(ROOT)}
        recorded = subprocess.check_output(
            ["bash", "-c", RECORDER + "".join(blocks(page, "sh"))], env=variables, text=True
        )
        with subtests.test(page.name):
            for arguments in (line.split("\0")[:-1] for line in recorded.splitlines()):
                if arguments[0] == "train":
                    arguments += ["--epochs", "1", *(() if "--splits" in arguments else ("--folds", "2"))]
                ended = fs(*arguments)
                assert ended.returncode == 0, (arguments, ended.stdout, ended.stderr)
            for code in blocks(page, "python"):
                exec(code, {})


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
