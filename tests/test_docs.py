import re
from pathlib import Path

import pytest

from featurestore.ingest import draw_tissue, write_slide

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.fixture(scope="module")
def demo_folder(ingest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for number in range(4):
        write_slide(folder / f"slides/demo-{number:02}.svs", draw_tissue(3072, 2304, number))
    ingest(folder / "slides", folder / "fs-demo/store", name="resnet50")
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_examples_run(demo_folder, monkeypatch, name):
    monkeypatch.chdir(demo_folder)
    exec(EXAMPLES[name], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
