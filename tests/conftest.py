import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import featurestore.ingest
from featurestore import draw_tissue, write_slide

# Exported encoders are shared within a run of the tests, and never with an earlier one.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="fs-test-cache-")
    os.environ["FS_CACHE"] = _CACHE.name

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The folder of real slides, tiles and tables."""
    if not os.environ.get("FS_TEST_DATA"):
        pytest.skip("FS_TEST_DATA does not name the folder of real test data")
    return Path(os.environ["FS_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A model folder with a very small timm network and seeded random weights."""
    import timm
    import torch
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("encoders") / "tiny"
    folder.mkdir()
    save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return str(folder)


@pytest.fixture(scope="session")
def ray_cluster():
    """One real Ray for every in-process ingest, so that each pays only for its actors."""
    from featurestore.ingest.pool import open_pool

    with ExitStack() as stack:
        stdout = sys.stdout
        stack.enter_context(open_pool(None, gpus=0))
        sys.stdout = stdout
        yield


@pytest.fixture(scope="session")
def ingest(ray_cluster, tiny_encoder):
    return partial(featurestore.ingest.ingest, encoder=tiny_encoder, verbose=False, device="cpu")


@pytest.fixture(scope="session")
def slides(tmp_path_factory):
    """Three small 20× slides named a, b and c. Do not change them."""
    folder = tmp_path_factory.mktemp("slides")
    for seed, name in enumerate("abc"):
        write_slide(folder / f"{name}.svs", draw_tissue(1800 + 200 * seed, 1300, seed, foci=seed))
    return folder


@pytest.fixture(scope="session")
def ingested(ingest, slides, tmp_path_factory):
    """The store of `slides` at the default levels. Do not change it."""
    folder = tmp_path_factory.mktemp("ingested")
    assert sorted(ingest(slides, folder).done) == ["a", "b", "c"]
    return folder


@pytest.fixture
def fs(monkeypatch, capsys):
    """Run the command in this process, and return its exit status and output."""
    from featurestore_cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fs", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A store of 48 patients whose class and risk follow a planted signal, and their label table."""
    import numpy as np

    from helpers import planted_slide, write_rows
    from made_stores import store_of

    folder, rng = tmp_path_factory.mktemp("planted"), np.random.default_rng(0)
    slides, rows = {}, [("patient", "slide", "kind", "months", "dead", "alive", "site")]
    for number in range(48):
        strength = (number % 2) * rng.uniform(2, 4)
        months, dead = round(50 * np.exp(-strength + rng.normal(0, 0.1)), 2), int(number % 7 > 0)
        for copy in range(1 + (number < 4)):
            slides[f"s{number}.{copy}"] = planted_slide(rng, 16, strength)
            kind = "tumour" if strength else "normal"
            rows.append((f"p{number}", f"s{number}.{copy}.svs", kind, months, dead, 1 - dead, number // 6))
    return store_of(folder / "store", slides, 16), write_rows(folder / "labels.csv", *rows)


@pytest.fixture
def quick_ingest(tiny_encoder, monkeypatch):
    """Ingest at 20× without Ray. It also takes Ray out of `fs ingest` in this process."""
    from fake_pool import open_fake_pool
    from featurestore.ingest import run

    monkeypatch.setattr(run, "open_pool", open_fake_pool)
    return partial(run.ingest, encoder=tiny_encoder, magnifications=[20], verbose=False, device="cpu")


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """A function that puts the nth of some small, different slides at a path."""
    folder = tmp_path_factory.mktemp("scans")

    def place(number, path):
        if not (original := folder / f"{number}.svs").exists():
            write_slide(original, draw_tissue(768, 640, number))
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(original, path)

    return place


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def restored_threads():
    """An encoder sets torch's thread count, which changes the last digits of a later test's sums."""
    import torch

    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
