import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from featurestore import feature_matrix, open_store


def test_ingest_prints_a_plan_and_names_failures(
    fs, ray_cluster, slides, tiny_encoder, tmp_path, monkeypatch
):
    monkeypatch.setenv("FS_STORE", str(tmp_path / "store"))
    (tmp_path / "bad.svs").write_text("no")
    ended = fs(
        "ingest", slides / "a.svs", tmp_path, "--encoder", tiny_encoder, "--magnifications", "10x, 20x"
    )
    assert ended.returncode == 1
    assert all(word in ended.stderr for word in ("2 found", "tiny", "10×, 20×", "Workers", "patches/s"))
    assert "1 done" in ended.stdout and "failed  bad: OpenSlide cannot open it" in ended.stdout
    assert "The limit was" in ended.stdout
    assert "OpenSlide cannot open it" in fs("status").stdout
    assert json.loads(fs("status", "--json").stdout)[0]["counts"] == {"done": 1, "empty": 0, "failed": 1}


def test_query_to_every_output(fs, ingested, tmp_path):
    expected = open_store(ingested).read("b", 20, region=(600, 300, 500, 400))
    query = ["query", "b.svs", "--store", ingested, "-m", "20", "--region", "600,300,500,400"]
    assert "6 of 6 patches" in fs(*query).stdout
    assert [[row["u"], row["v"]] for row in json.loads(fs(*query, "--json").stdout)] == expected.uv.tolist()
    fs(*query, "-o", tmp_path / "q.parquet")
    assert np.array_equal(feature_matrix(pq.read_table(tmp_path / "q.parquet")), expected.features)
    fs(*query, "-o", tmp_path / "q.npz")
    assert np.array_equal(np.load(tmp_path / "q.npz")["features"], expected.features)
    assert np.array_equal(np.load(tmp_path / "q.npz")["xy"], expected.xy)
    assert "0 of 0 patches" in fs(*query[:-1], "90000,0,1,1").stdout


def test_remove(fs, ingested, tmp_path):
    store = shutil.copytree(ingested, tmp_path / "store")
    assert fs("remove", "a", "nope", "--store", store).returncode == 1
    assert fs("remove", "a", "--store", store).returncode == 0
    assert list(open_store(store).records) == ["b", "c"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["query", "z"], 1, "Nearest: "),
        (["query", "a", "-m", "40"], 1, "Its levels: 0.625×"),
        (["query", "a", "--region", "1,2"], 2, "--region takes numbers"),
        (["query", "a", "-o", "q.csv"], 2, ".parquet or .npz"),
        (["query", "a", "-o", "/no/such/q.npz"], 1, "/no/such"),
        (["ingest", "/no/such"], 1, "does not exist"),
        (["ingest", ".", "--magnifications", "10,15"], 2, "powers of two"),
        (["ingest", ".", "--mpp", "40"], 2, "0.25 at 40×"),
        (["status", "--set", "uni"], 1, "Its sets: tiny"),
    ],
)
def test_mistakes_get_one_message(fs, ingested, arguments, status, message):
    ended = fs(*arguments, "--store", ingested)
    assert (ended.returncode, ended.stdout) == (status, "")
    assert message in ended.stderr and ended.stderr.count("\n") == 1
