import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

from featurestore import FeatureStoreError, open_store
from featurestore.store.writing import commit
from featurestore_trainers import BagDataset, LabelColumns, PyramidDataset, Run, train
from featurestore_trainers.training import feeding
from featurestore_trainers.training import loop as fitting
from helpers import planted_slide, write_rows
from made_stores import stage, store_of

CLASSES, SURVIVAL = LabelColumns("kind"), LabelColumns(time="months", event="dead")


def quick(name, store, labels, out, columns=CLASSES, seed=0, folds=2, splits=None, **options):
    options = {"epochs": 3, "batch_size": 8, **options}
    return train(
        name,
        store,
        labels,
        out,
        columns,
        folds=folds,
        splits=splits,
        options=options,
        seed=seed,
        verbose=False,
    )[0]


def weights(run, fold=0):
    return (run.fold_folder(fold) / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["paths", "ht-mil"])
def test_a_seed_reproduces_a_run(planted, tmp_path, name):
    first, again, other = (
        quick(name, *planted, tmp_path / str(n), seed=seed, epochs=1) for n, seed in enumerate((3, 3, 4))
    )
    assert weights(first) == weights(again) != weights(other)


def test_a_resumed_run_equals_an_unbroken_one_even_if_the_store_grew(planted, tmp_path, monkeypatch):
    folder, labels = shutil.copytree(planted[0].location, tmp_path / "store"), planted[1]
    options = {"epochs": 5, "patience": 9, "decay": "cosine", "optimizer": "radam-lookahead"}
    unbroken = quick("abmil", open_store(folder), labels, tmp_path / "a", **options)
    run_epoch, epochs = fitting.Trainer._run_epoch, []

    def interrupted(*arguments):
        epochs.append(1)
        if len(epochs) == 9:
            raise KeyboardInterrupt
        run_epoch(*arguments)

    monkeypatch.setattr(fitting, "_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(fitting.Trainer, "_run_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quick("abmil", open_store(folder), labels, tmp_path / "b", **options)
    with pytest.raises(FeatureStoreError, match="not finished"):
        Run(tmp_path / "b").load_model(1)
    store = open_store(folder)
    commit(
        folder,
        "made",
        [
            stage(
                store, "s5.0", planted_slide(np.random.default_rng(9), 16, 0), store.records["s5.0"].revision
            )
        ],
    )
    resumed = quick("abmil", open_store(folder), labels, tmp_path / "b", **options)
    assert len(epochs) == 11 and weights(resumed, 1) == weights(unbroken, 1)
    assert not list(resumed.folder.rglob("*.pt"))
    with pytest.raises(FeatureStoreError, match="differs in: lr"):
        quick("abmil", open_store(folder), labels, tmp_path / "b", **options, lr=0.5)


@pytest.mark.parametrize("name", ["abmil", "linear"])
def test_test_patients_shape_nothing_that_is_learned(planted, tmp_path, name):
    store, labels = planted
    splits = write_rows(
        tmp_path / "splits_0.csv", ("train", "val"), *[(f"p{n}", f"p{n + 40}" * (n < 8)) for n in range(40)]
    )
    table = pd.read_csv(labels)
    held_out = table.patient.str[1:].astype(int) >= 40
    table.loc[held_out, "months"] *= 100
    table.loc[held_out, "slide"] = table.slide[held_out].to_numpy()[::-1]
    table.to_csv(tmp_path / "changed.csv")
    runs = [
        quick(name, store, path, tmp_path / path.stem, SURVIVAL, folds=None, splits=splits, patience=2)
        for path in (labels, tmp_path / "changed.csv")
    ]
    assert weights(runs[0]) == weights(runs[1])
    assert runs[0].fold_result(0).bin_edges == runs[1].fold_result(0).bin_edges


def test_splitting_an_update_into_passes_and_streaming_change_nothing(planted, tmp_path, monkeypatch):
    whole = quick("mean", *planted, tmp_path / "a", lr=0.01)
    monkeypatch.setitem(feeding._PATCHES_PER_PASS, "cpu", 30)
    monkeypatch.setattr(feeding, "_CACHE_BYTES", 0)
    split = quick("mean", *planted, tmp_path / "b", lr=0.01)
    np.testing.assert_allclose(whole.fold_result(0).scores, split.fold_result(0).scores, atol=1e-5)


@pytest.mark.filterwarnings("ignore:lance is not fork-safe")
@pytest.mark.parametrize("context", ["spawn", "fork"])
def test_loaders_work_under_dataloader_workers(planted, context):
    store, cases = open_store(planted[0].location), ["s5.0", ["s0.0", "s0.1"], "s7.0"]
    options = {"num_workers": 1, "multiprocessing_context": context, "timeout": 60}
    bags, numbers = next(iter(BagDataset(store, cases, 20).loader(2, **options)))
    expected = [store.read(slide, 20) for slide in ("s5.0", "s0.0", "s0.1")]
    assert numbers.tolist() == [0, 1] and bags.segments.sizes.tolist() == [
        len(expected[0]),
        len(expected[1]) + len(expected[2]),
    ]
    assert np.array_equal(bags.features, np.concatenate([bag.features for bag in expected]))
    pyramid, _ = next(iter(PyramidDataset(store, cases, 5).loader(3, **options)))
    assert pyramid.source is store
    chosen = torch.tensor([len(pyramid.top) - 1, 0])
    below, ancestor = pyramid.below(pyramid.top, chosen, 20)
    assert torch.equal(below.uv // 4, pyramid.top.uv[chosen[ancestor]]) and set(below.case.tolist()) == {0, 2}


def test_training_loads_no_slide_library(planted, tmp_path):
    program = (
        "import sys, featurestore, featurestore_trainers as t;"
        "t.train('paths', featurestore.open_store(sys.argv[1]), *sys.argv[2:],"
        " t.LabelColumns(time='months', event='dead'), folds=2, options={'epochs': 1});"
        "print({'ray', 'timm', 'openslide'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, planted[0].location, planted[1], tmp_path])
        == b"set()\n"
    )


def test_train_compare_predict_and_heatmap_as_commands(fs, planted, tmp_path, monkeypatch):
    store, labels = planted
    monkeypatch.chdir(tmp_path)
    common = ["--store", store.location, "--labels", labels, "--target", "kind", "--folds", 3]
    ended = fs(
        "train",
        "linear",
        "paths",
        *common,
        "--epochs",
        1,
        "-O",
        "top-k=2",
        "--group-by",
        "site",
        "--out",
        "runs",
    )
    assert (
        "48 patients with 52 slides (normal: 24, tumour: 24)" in ended.stderr and "runs/paths" in ended.stdout
    )
    metrics = json.loads((tmp_path / "runs/linear/metrics.json").read_text())
    assert metrics["mean"] == pytest.approx(np.mean(metrics["folds"])) and metrics["ci95"][0] > 0.9
    assert sorted(pd.read_csv("runs/paths/predictions.csv").patient) == sorted(f"p{n}" for n in range(48))
    assert all(PIL.Image.open(f"runs/paths/{name}.png").width > 500 for name in ("loss", "roc"))

    standings = json.loads(fs("compare", "runs", "--json", "-o", "t.csv", "-o", "t.md", "-o", "t.png").stdout)
    assert [row["model"] for row in standings] == pd.read_csv("t.csv").model.tolist() == ["linear", "paths"]
    assert (
        standings[1]["difference_ci95"][0] <= standings[1]["difference"] <= standings[1]["difference_ci95"][1]
    )
    fs("train", "linear", *common, "--seed", 1, "--out", "other")
    assert "different folds" in fs("compare", "runs", "other").stderr
    assert fs("compare", "runs", "other", "--unpaired").returncode == 0

    rng = np.random.default_rng(1)
    store_of(
        tmp_path / "new",
        {f"n{n}": planted_slide(rng, 16, 3 * (n % 2)) for n in range(8)}
        | {
            "s3.0": {m: (store.keys("s3.0", m), store.read("s3.0", m).features) for m in store.patch_counts()}
        },
        16,
    )
    write_rows(
        tmp_path / "new.csv",
        ("slide", "kind"),
        ("s3.0", "Tumour"),
        *[(f"n{n}", ["Normal", "Tumour"][n % 2]) for n in range(8)],
    )
    ended = fs("predict", "runs/linear", "--store", "new", "--labels", "new.csv", "-o", "p.csv")
    assert "trained on 1 of them" in ended.stdout and "On 8 new patients: AUC 1.000" in ended.stdout
    assert pd.read_csv("p.csv").query("seen_in_training == 1").patient.tolist() == ["s3.0"]
    store_of(tmp_path / "alien", {"x": planted_slide(rng, 16, 0)}, 16, encoder="other")
    assert (
        "encoder is unknown there and other here"
        in fs("predict", "runs/linear", "--store", "alien", "-o", "p.csv").stderr
    )

    assert "held out" in fs("heatmap", "runs/paths", "s1.0.svs").stdout
    features = json.loads((tmp_path / "runs/paths/heatmaps/s1.0.geojson").read_text())["features"]
    top = [f for f in features if f["properties"]["measurements"]["magnification"] == 0.625]
    rings = np.array([f["geometry"]["coordinates"][0] for f in top])
    assert rings[:, 0].tolist() == rings[:, 4].tolist() == store.read("s1.0", 0.625).xy.tolist()
    assert (rings[:, 2] - rings[:, 0] == 8192).all()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["path", "--target", "kind"], 2, "There are: paths"),
        (["paths"], 2, "Say what to predict"),
        (["paths", "--time", "months"], 2, "one of --event"),
        (["paths", "--target", "kind", "-O", "topk=3"], 2, "Nearest: top_k"),
        (["paths", "--target", "kind", "--lr", "0"], 2, "lr=0.0 is not allowed"),
        (["abmil", "--target", "kind", "--magnification", "40"], 1, "reads 40×"),
        (["abmil", "--target", "kind", "--where", "kind=tumour"], 1, "only the class tumour"),
        (["abmil", "--target", "kind", "--folds", "40"], 1, "Lower --folds"),
        (["abmil", "--time", "months", "--event", "dead", "--where", "dead=0"], 1, "no event to train on"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(fs, planted, tmp_path, arguments, status, message):
    ended = fs(
        "train", *arguments, "--store", planted[0].location, "--labels", planted[1], "--out", tmp_path / "run"
    )
    assert ended.returncode == status and message in ended.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_paths_on_slide_files_embeds_only_its_choices_and_agrees_with_the_store(
    fs, ingested, slides, tiny_encoder, tmp_path
):
    labels = write_rows(tmp_path / "labels.csv", ("slide", "y"), *zip("abc", "010", strict=True))
    splits = write_rows(tmp_path / "splits_0.csv", ("train", "val"), ("a", "c"), ("b", ""))
    run = tmp_path / "run"
    options = ["-O", "top_k=1", "--epochs", 2, "--splits", splits, "--out", run]
    assert (
        fs("train", "paths", "--store", ingested, "--labels", labels, "--target", "y", *options).returncode
        == 0
    )
    (tmp_path / "bad.svs").write_text("no")
    stored = json.loads(fs("predict", run, "-o", tmp_path / "s.csv", "--json").stdout)
    ended = fs(
        "predict",
        run,
        slides,
        tmp_path / "bad.svs",
        "--encoder",
        tiny_encoder,
        "-o",
        tmp_path / "f.csv",
        "--json",
    )
    direct = json.loads(ended.stdout)
    assert ended.returncode == 1 and list(direct["failed"]) == ["bad"]
    assert [row["p_1"] for row in direct["rows"]] == pytest.approx(
        [row["p_1"] for row in stored["rows"]], abs=1e-4
    )
    assert (
        15
        <= direct["embedded_patches"]
        <= 3 * 12
        < open_store(ingested).table.count_rows("magnification < 20")
    )
