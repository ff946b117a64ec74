import json
import os
import shutil

import pytest

from featurestore import open_store, verify
from helpers import TESTS, contents, in_namespaces


def test_a_partition_a_lost_node_and_a_new_node_give_the_clean_store(
    ingested, slides, tiny_encoder, tmp_path
):
    (tmp_path / "slides").mkdir()
    for number in range(60):
        shutil.copy(slides / "a.svs", tmp_path / f"slides/{number}.svs")
    ended = in_namespaces(f"bash {(TESTS / 'cluster.sh')} {tiny_encoder}", tmp_path)
    assert len(json.loads(ended.stdout)["done"]) == 60
    before_work, during_work = ended.stderr.split("Workers  2 on 2 cores of 2 nodes")
    assert "10.99.0.4 is left out. It cannot read 60 of the slides" in before_work
    assert "10.99.0.2 left" in during_work and "10.99.0.3 left" in during_work
    store, clean = open_store(tmp_path / "store"), open_store(ingested).read_table("a").drop_columns("slide")
    assert all(store.read_table(slide).drop_columns("slide") == clean for slide in store.records)
    assert store.table.count_rows() == 60 * len(clean) and verify(store.location).damage == []


def test_both_slurm_scripts_on_a_real_slurm(ingested, slides, tiny_encoder, tmp_path):
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs Slurm installed, and root")
    in_namespaces(
        f"bash {(TESTS / 'slurm.sh')} {slides} {tiny_encoder} || ! tail ./*.out ./*.log",
        tmp_path,
    )
    assert contents(tmp_path / "array") == contents(tmp_path / "ray") == contents(ingested)
    assert sum("Workers  1 on 1 cores" in log.read_text() for log in tmp_path.glob("slurm-*_*.out")) == 2
