import json
import os
import shutil

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from featurestore import FeatureStoreError, feature_matrix, open_store
from featurestore.interop import export_features, import_features
from featurestore.interop.foreign import distinct_keys
from helpers import Payload

RNG = np.random.default_rng(0)


def write_h5(path, attributes=(), coords_attributes=(), **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(attributes)
        file["coords"].attrs.update(coords_attributes)


def features(count, dtype=np.float32):
    return RNG.standard_normal((count, 8)).astype(dtype)


def write_trident(folder, slide, magnification, xy, values, overlap=0, encoder="uni_v1"):
    stated = {
        "patch_size": 256,
        "level0_magnification": 40,
        "target_magnification": magnification,
        "overlap": overlap,
    }
    path = folder / f"{magnification}x_256px_{overlap}px_overlap/features_{encoder}/{slide}.h5"
    write_h5(path, (), stated | {"level0_width": "None"}, features=values, coords=np.reshape(xy, (-1, 2)))
    with h5py.File(path, "a") as file:
        file["features"].attrs["encoder"] = encoder
    return path


def by_corner(xy, values):
    return sorted(zip(np.asarray(xy).tolist(), np.asarray(values).tolist(), strict=True))


@pytest.mark.parametrize("file_format", ["trident", "clam", "stamp", "paths"])
def test_an_export_imports_again_unchanged(fs, ingested, tmp_path, file_format):
    assert fs("export", tmp_path / "out", "--format", file_format, "--store", ingested).returncode == 0
    hints = {"clam": ["--magnification", 20], "trident": []}.get(file_format, ["--mpp", 0.5])
    assert (
        "3 done"
        in fs("import", tmp_path / "out", "--format", file_format, "--store", tmp_path / "s", *hints).stdout
    )
    original, copy = open_store(ingested), open_store(tmp_path / "s")
    assert copy.magnifications("b") == (
        [20] if file_format in ("clam", "stamp") else original.magnifications("b")
    )
    for level in copy.magnifications("b"):
        before, after = original.read("b", level), copy.read("b", level)
        assert all(
            np.array_equal(getattr(before, name), getattr(after, name)) for name in ("features", "uv", "xy")
        )
        assert copy.footprint_px("b", level) == original.footprint_px("b", level)
    assert (
        copy.recipe.weights_sha256 is None
        and copy.table.to_table()["tissue"].null_count == copy.table.count_rows()
    )
    assert "not empty" in fs("export", tmp_path / "out", "--format", file_format, "--store", ingested).stderr
    assert (
        fs("status", "--store", tmp_path / "s", "--slides").returncode
        == fs("query", "b", "--store", tmp_path / "s").returncode
        == 0
    )


def test_torchmil_reads_a_trident_export(ingested, tmp_path):
    from torchmil.datasets import TridentWSIDataset

    store = open_store(ingested)
    export_features(store, tmp_path / "out", "trident", magnifications=[20], verbose=False)
    (tmp_path / "labels.csv").write_text("name,y\na,0\nb,1\nc,0\n")
    dataset = TridentWSIDataset(
        f"{tmp_path}/out/20x_256px_0px_overlap/", str(tmp_path / "labels.csv"), "tiny", wsi_names=["b"],
        bag_keys=["X", "Y", "coords"], patch_size=256, wsi_name_col="name", wsi_label_col="y",
    )  # fmt: skip
    assert np.array_equal(dataset[0]["X"], store.read("b", 20).features)
    assert np.array_equal(dataset[0]["coords"], store.keys("b", 20) - store.keys("b", 20).min(0))


def test_parquet_and_a_smaller_store(fs, ingested, tmp_path):
    store, chosen = open_store(ingested), ["--store", ingested, "--slide", "c", "--magnifications", "5,10"]
    fs("export", tmp_path / "p", "--format", "parquet", *chosen)
    fs("export", tmp_path / "s", "--format", "store", *chosen)
    small, expected = open_store(tmp_path / "s"), store.read_table("c", [5, 10])
    assert np.array_equal(feature_matrix(pq.read_table(tmp_path / "p")), feature_matrix(expected))
    assert small.read_table("c") == expected and list(small.records) == ["c"] and small.recipe == store.recipe
    assert small.record("c").thumbnail == store.record("c").thumbnail and small.record("c").path is None


def test_a_trident_job_resumes_and_gains_levels(tmp_path):
    job, store, values = tmp_path / "job", tmp_path / "store", features(2)
    write_trident(job, "a.1", 20, [[1024, 512], [0, 0]], values)
    write_trident(job, "blank", 20, [], np.empty(0))
    write_trident(job, "busy", 20, [[0, 0]], features(1)).with_suffix(".h5.lock").touch()
    result = import_features(job, "trident", store)
    assert (result.feature_set, result.done, result.empty) == ("uni_v1", ["a.1"], ["blank"])
    bag = open_store(store).read("a.1", 20, uv=[(2, 1), (0, 0)])
    assert bag.features.dtype == np.float32 and np.array_equal(bag.features, values)
    assert len(import_features(job, "trident", store).unchanged) == 2

    import_features(
        write_trident(tmp_path / "more", "a.1", 10, [[1024, 0]], features(1)).parent, "trident", store
    )
    assert np.array_equal(open_store(store).children("a.1", 10, [(1, 0)]).features, values[:1])
    write_trident(tmp_path / "namesake", "a.1", 20, [[0, 0]], features(1))
    assert "already holds other" in import_features(tmp_path / "namesake", "trident", store).failed["a.1"]
    write_trident(job, "a.1", 20, [[0, 0]], features(1), encoder="phikon")
    with pytest.raises(FeatureStoreError, match="several kinds"):
        import_features(job, "trident", store)
    assert import_features(job, "trident", store, encoder="phikon").feature_set == "phikon"


def test_clams_lattices_lose_no_patch(tmp_path):
    contour = np.argwhere(np.ones((3, 4))) * 512
    xy, values = np.concatenate([contour + 17, contour + 300]), features(24)
    write_h5(tmp_path / "in/h5_files/s.h5", features=values, coords=xy.astype(np.int32))
    import_features(tmp_path / "in", "clam", tmp_path / "store")
    store = open_store(tmp_path / "store")
    assert store.recipe.coordinates == "free" and store.footprint_px("s", 0) == 512
    assert len(np.unique(store.read("s").uv, axis=0)) == 24
    export_features(store, tmp_path / "out", "clam")
    with h5py.File(tmp_path / "out/h5_files/s.h5") as file:
        assert by_corner(file["coords"], file["features"]) == by_corner(xy, values)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=60))
def test_colliding_keys_move_apart_and_the_first_stays(keys):
    moved = list(map(tuple, distinct_keys(np.array(keys)).tolist()))
    assert len(set(moved)) == len(keys) and min(map(min, moved)) >= 0
    assert all(moved[keys.index(key)] == key for key in keys)


def test_bare_tensors_keep_their_order_and_bad_files_fail_alone(tmp_path):
    values = features(300)
    files = {
        "good": torch.tensor(values),
        "nan": torch.full((1, 8), np.nan),
        "narrow": torch.ones(2, 4),
        "code": Payload(tmp_path / "ran"),
    }
    for name, content in {**files, "cut": torch.ones(99, 8), "dict": {"features": torch.ones(1, 8)}}.items():
        torch.save(content, tmp_path / f"{name}.pt")
    os.truncate(tmp_path / "cut.pt", 900)
    result = import_features(tmp_path, "clam", tmp_path / "store")
    assert result.done == ["good"] and len(result.failed) == 5 and not (tmp_path / "ran").exists()
    assert "width is 8 there and 4 here" in result.failed["narrow"]
    store = open_store(tmp_path / "store")
    assert np.array_equal(store.read("good").features, values) and store.recipe.coordinates == "none"
    with pytest.raises(FeatureStoreError, match="Export as clam"):
        export_features(store, tmp_path / "out", "trident")


def test_stamps_drifting_micrometres_round_to_the_grid(tmp_path):
    uv, stated = (
        np.array([[0, 0], [150, 3]]),
        {"tile_size_um": 256.0, "tile_size_px": 224, "unit": "um", "extractor": "conch"},
    )
    write_h5(
        tmp_path / "in/uuid/s.h5",
        stated,
        feats=features(2, np.float16),
        coords=(uv * 256.2).astype(np.float32),
    )
    import_features(tmp_path / "in", "stamp", tmp_path / "store")
    store = open_store(tmp_path / "store", "conch")
    assert store.keys("s", 8.75).tolist() == uv.tolist() and store.table.to_table()["x"].null_count == 2
    shutil.copytree(tmp_path / "in/uuid", tmp_path / "in/again")
    with pytest.raises(FeatureStoreError, match="share one slide id"):
        import_features(tmp_path / "in", "stamp", tmp_path / "store")


def test_stamps_oldest_files_count_in_tiles_of_224(tmp_path):
    write_h5(tmp_path / "in/s.h5", feats=features(2), coords=np.array([[224, 0], [448, 672]]))
    import_features(tmp_path / "in", "stamp", tmp_path / "store")
    assert open_store(tmp_path / "store").keys("s", 8.75).tolist() == [[1, 0], [2, 3]]


def test_a_real_file_without_attributes_keeps_its_coordinates(data, tmp_path):
    (slide,) = import_features(data / "features", "stamp", tmp_path).done
    bag = open_store(tmp_path).read(slide)
    with h5py.File(data / f"features/{slide}.h5") as file:
        assert by_corner(bag.xy, bag.features) == by_corner(file["coords"], file["feats"])


def test_paths_grids_are_row_first_and_keep_features_that_sum_to_zero(tmp_path):
    dense = torch.zeros(3, 5, 2)
    dense[0, 3] = torch.tensor([1.0, -1.0])
    torch.save(dense, tmp_path / "a_b_2.500.pt")
    import_features(tmp_path, "paths", tmp_path / "store")
    assert open_store(tmp_path / "store").keys("a_b", 2.5).tolist() == [[3, 0]]
    export_features(open_store(tmp_path / "store"), tmp_path / "out", "paths")
    assert torch.equal(torch.load(tmp_path / "out/a_b_2.500.pt"), dense)


def test_the_real_kidney_cohort_gives_the_known_linear_score(fs, data, tmp_path):
    cohort, store = data / "cohorts/tcga-kidney", ["--store", tmp_path / "store"]
    assert "905 done" in fs("import", cohort, "--format", "clam", *store).stdout
    ended = fs(
        "train",
        "linear",
        "--labels",
        cohort / "labels.csv.zip",
        "--target",
        "oncotree_code",
        "--out",
        tmp_path / "r",
        "--json",
        *store,
    )
    assert json.loads(ended.stdout)["mean"] == pytest.approx(0.985, abs=0.01)
