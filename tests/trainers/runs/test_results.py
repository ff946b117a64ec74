"""The cohort is the one that was asked for, and its numbers mean what they say."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from featurestore import open_store
from featurestore_trainers import MODELS, LabelColumns, PyramidDataset, Run, read_labels
from helpers import bags_store, files_in, read_rows, refused, slides_by_case, succeeded, write_rows

TRAIN = ["train", "linear", "--labels", "labels.csv", "--target", "y", "--out", "run"]
SURVIVAL = ["--labels", "labels.csv", "--time", "t", "--event", "e", "--out", "run"]
KIDNEYS = [
    ("patient", "type", "days", "y"),
    ("TCGA-B0-0001", "KIRC", 5, 0),
    ("TCGA-BP-0002", "KIRP", 999, 1),
    ("TCGA-BQ-0003", "LUAD", 1000, 0),
]


def kept(fs, condition):
    ended = fs("labels", write_rows(Path("t.csv"), *KIDNEYS), "--target", "y", "--where", condition, "--json")
    return ended.returncode or "".join(case["id"][-1] for case in json.loads(ended.stdout)["patients"])


def metrics(run="run"):
    return json.loads(Path(run, "metrics.json").read_text())


@pytest.mark.parametrize(
    ("condition", "outcome"),
    [
        ("type!~KIR", "3"),
        ("!type=KIRC", 2),
        ("~type=KIRC", 2),
        ("type^=KIRC", 2),
        ("type!==KIRC", 1),
        ("type!=KIRK", 1),
        ("type!=KIRC,KIRP", 1),
        ("days>=1,000", 2),
        ("site!=B0", "23"),
        ("site=MSKCC", "23"),
    ],
)
def test_a_condition_selects_what_it_says_or_is_refused(fs, here, condition, outcome):
    assert kept(fs, condition) == outcome


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["-", "+", "++", "NA"], ["-", "+", "++"]),
        (["-", "1+", "2+", "--"], ["-", "1+", "2+"]),
        (["[Grade 1]", "[Grade 2]", "[Not Available]", "-"], ["[Grade 1]", "[Grade 2]"]),
    ],
)
def test_signs_and_brackets_can_be_classes(here, cells, classes):
    path = write_rows(here / "t.csv", ("slide", "y"), *enumerate(cells))
    assert [case.label for case in read_labels(path, LabelColumns("y")).patients] == classes


def test_a_measurement_is_not_taken_for_classes(fs, here):
    bags_store("fs-store", [f"s{n}" for n in range(120)])
    write_rows(
        here / "labels.csv", ("slide", "y", "code"), *[(f"s{n}", 40 + n % 20, n % 12) for n in range(120)]
    )
    refused(fs(*TRAIN), "measurement")
    succeeded(fs(*TRAIN[:5], "code", *TRAIN[6:], "-O", "penalty=1"))


@pytest.mark.parametrize(
    "twice",
    [["--target", "y"], ["--lr", 1, "--lr", 2], ["--set", "a", "--set", "made"], ["--lr", 1, "-O", "lr=2"]],
)
def test_an_option_given_twice_is_a_usage_error(fs, here, twice):
    bags_store("fs-store", [f"s{n}" for n in range(10)])
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", n % 2) for n in range(10)])
    refused(fs(*TRAIN, *twice), "one value", [2])


def test_linear_calls_the_rarer_class_and_records_its_penalty(fs, here):
    bags_store("fs-store", {f"s{n}": 5 * (n < 20) for n in range(100)})
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", int(n < 20)) for n in range(100)])
    succeeded(fs(*TRAIN))
    assert all(abs(float(row["p_1"]) - int(row["label"])) < 0.2 for row in read_rows("run/predictions.csv"))
    assert len(metrics()["penalty"]) == 5 and max(metrics()["penalty"]) <= 1


def test_scores_cover_the_classes_that_are_present(fs, here):
    labels = {f"s{n}": "abc"[n % 3] for n in range(45)} | {"rare": "d"}
    bags_store("fs-store", {slide: ord(label) - 97 for slide, label in labels.items()})
    write_rows(here / "labels.csv", ("slide", "y"), *labels.items())
    assert "d absent from 4 of the folds" in succeeded(fs(*TRAIN)).stdout
    rows = [row for row in read_rows("run/predictions.csv") if row["fold"] == "0"]
    each = [
        roc_auc_score([r["label"] == c for r in rows], [float(r[f"p_{c}"]) for r in rows])
        for c in {r["label"] for r in rows}
    ]
    assert None not in metrics()["folds"] and metrics()["folds"][0] == pytest.approx(np.mean(each))
    bags_store("theirs", {f"t{n}": 2 * (n % 2) for n in range(12)}, seed=1)
    write_rows(here / "theirs.csv", ("slide", "y"), *[(f"t{n}", "ac"[n % 2]) for n in range(12)])
    ended = fs("predict", "run", "--store", "theirs", "--labels", "theirs.csv", "-o", "p.csv")
    assert "AUC 1.000" in ended.stdout and "b, d absent" in ended.stdout


@pytest.fixture
def survivors(here):
    """Sixty patients, whose risk is their first feature."""
    risks = np.random.default_rng(0).normal(size=60)
    bags_store("fs-store", {f"slide{n}x": 2 * risk for n, risk in enumerate(risks)})
    rows = [
        (f"person{n}x", f"slide{n}x", f"{100 * np.exp(-r):.4f}", int(n % 4 > 0)) for n, r in enumerate(risks)
    ]
    return write_rows(here / "labels.csv", ("patient", "slide", "t", "e"), *rows) and rows


@pytest.mark.parametrize("model", ["linear", "abmil"])
def test_each_folds_risk_is_standardised_on_its_training_patients(fs, survivors, model):
    succeeded(fs("train", model, *SURVIVAL, "--folds", 2, "--epochs", 2))
    out_of_fold = {row["patient"]: row for row in read_rows("run/predictions.csv")}
    for fold in "01":
        succeeded(fs("predict", "run", "--fold", fold, "-o", "p.csv"))
        risks = {row["patient"]: float(row["risk"]) for row in read_rows("p.csv")}
        trained = [risks[name] for name, row in out_of_fold.items() if row["fold"] != fold]
        assert (np.mean(trained), np.std(trained)) == pytest.approx((0, 1), abs=1e-3)
        tested = {name: float(row["risk"]) for name, row in out_of_fold.items() if row["fold"] == fold}
        assert {name: risks[name] for name in tested} == pytest.approx(tested, abs=1e-3)


def test_groups_are_resampled_and_seeds_move_them(fs, here):
    """The feature tells the classes apart at half of the sites, and the wrong way round at the others."""
    sites = [site for site in range(12) for _ in range(10 + 6 * site)]
    bags_store("fs-store", {f"s{n}": (n % 2) * (4 if site % 3 else -4) for n, site in enumerate(sites)})
    write_rows(
        here / "labels.csv", ("slide", "y", "site"), *[(f"s{n}", n % 2, s) for n, s in enumerate(sites)]
    )
    companions = []
    for seed in (0, 1):
        succeeded(
            fs(*TRAIN[:-1], seed, "--group-by", "site", "--seed", seed, "--folds", 3, "-O", "penalty=1")
        )
        rows = read_rows(f"{seed}/predictions.csv")
        companions.append(
            {frozenset(row["patient"] for row in rows if row["fold"] == fold) for fold in "012"}
        )
    assert not companions[0] & companions[1]
    assert np.ptp(metrics("0")["ci95"]) > 0.3


def test_a_runs_conditions_hold_in_prediction_until_they_are_replaced(fs, here):
    for name, seed in (("fs-store", 0), ("theirs", 1)):
        bags_store(name, [f"{name}{n}" for n in range(24)], seed=seed)
        rows = [(f"{name}{n}", n % 2, "KIRC" if n < 10 else "LUAD") for n in range(24)]
        write_rows(here / ("labels.csv" if seed == 0 else "theirs.csv"), ("slide", "y", "type"), *rows)
    succeeded(fs(*TRAIN, "--where", "type=KIRC"))
    predict = ["predict", "run", "--store", "theirs", "--labels", "theirs.csv", "-o", "p.csv"]
    for more, count in (([], 10), (["--where", "type=LUAD"], 14), (["--where", "all"], 24)):
        assert f"On {count} new patients" in fs(*predict, *more).stdout
    write_rows(here / "theirs.csv", ("slide", "y"), *[row[:2] for row in rows])
    refused(fs(*predict), "--where all")


def test_a_model_is_given_away_without_patients_or_paths(fs, survivors, here):
    succeeded(fs("train", "abmil", *SURVIVAL, "--folds", 2, "--epochs", 1, "--where", "patient!=person7x"))
    succeeded(fs("predict", "run", "--labels", "labels.csv", "--where", "all", "-o", "own.csv"))
    succeeded(fs("predict", "run/model", "--labels", "labels.csv", "-o", "inside.csv"))
    assert {row["seen_in_training"] for row in read_rows("inside.csv")} == {"1"}
    shutil.copytree("run/model", "given")
    shutil.rmtree("run")
    secrets = [str(here), "fs-store", *(text for row in survivors for text in row[:3])]
    assert not [text for text in secrets for data in files_in("given").values() if text.encode() in data]
    succeeded(fs("predict", "given", "--labels", "labels.csv", "-o", "theirs.csv"))
    assert [row["risk"] for row in read_rows("theirs.csv")] == [row["risk"] for row in read_rows("own.csv")]
    succeeded(fs("heatmap", "given", "slide3x", "-o", "h.png"))


def test_survival_where_only_the_dead_have_times_is_refused(fs, survivors, here):
    write_rows(
        here / "labels.csv", ("patient", "slide", "t", "e"), *[(p, s, t * e, e) for p, s, t, e in survivors]
    )
    refused(fs("train", "linear", *SURVIVAL), "censored patients have no time")


def test_slides_that_a_condition_leaves_out_are_not_called_unlabelled(fs, survivors):
    errors = succeeded(fs("train", "linear", *SURVIVAL, "--where", "t>50")).stderr
    assert "no label" not in errors and "slides: not t>50" in errors


def test_a_slide_whose_fine_patches_are_all_filtered_out_is_left_out(fs, quick_ingest, scans, here):
    import cv2

    from featurestore import draw_tissue, write_slide

    for number in range(4):
        scans(number, here / f"slides/s{number}.svs")
    write_slide(here / "slides/blurred.svs", cv2.GaussianBlur(draw_tissue(768, 640, 9), (0, 0), 4))
    quick_ingest("slides", magnifications=[2.5, 5, 10, 20])
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", n % 2) for n in range(4)], ("blurred", 0))
    limit = float(open_store("fs-store").read("blurred", 20).sharpness.max()) + 0.01
    options = ["--magnifications", "2.5,5,10,20", "--min-sharpness", limit, "--epochs", 1, "--folds", 2]
    assert "pass the filter" in succeeded(fs("train", "paths", *TRAIN[2:], *options)).stderr
    assert sorted(slides_by_case("run")) == ["s0", "s1", "s2", "s3"]


def test_two_encoders_in_files_of_one_name_each_fill_their_own_set(quick_ingest, scans, here):
    for folder, factor in (("v1", 1), ("v2", 3)):
        (here / folder).mkdir()
        (here / folder / "twin_part.py").write_text(
            "import torch\nclass Net(torch.nn.Module):\n"
            f"    def forward(self, images):\n        return images.mean((2, 3)) * {factor}\n"
        )
        (here / folder / "twin.py").write_text("from twin_part import Net\ndef build():\n    return Net()\n")
    quick_ingest(scans(0, here / "a.svs"), encoder=["v1/twin.py:build", "v2/twin.py:build"], name=["a", "b"])
    first, second = (open_store("fs-store", name).read("a", 20).features for name in "ab")
    np.testing.assert_allclose(second, 3 * first, rtol=2e-3)


def test_filters_add_up(ingested):
    store = open_store(ingested)
    assert store.filtered(min_tissue=0.5).filtered(max_ink=0.5).read("a", 20).tissue.min() >= 0.5
    assert store.read("a", 20).tissue.min() < 0.5


def test_paths_selects_at_random_only_at_inference_and_clam_does_not_subtype(fs, planted, here):
    options = ["--labels", planted[1], "--target", "kind", "--store", planted[0].location, "--folds", 2]
    options += ["--epochs", 1, "-O", "top_k=1"]
    for selection in ("learned", "random"):
        succeeded(fs("train", "paths", *options, "-O", f"selection={selection}", "--out", selection))
    learned, random = (Run(name).load_model(0) for name in ("learned", "random"))
    assert all(map(torch.equal, learned.state_dict().values(), random.state_dict().values()))
    pyramid, _ = next(iter(PyramidDataset(planted[0], ["s5.0", "s6.0", "s7.0"], 0.625).loader(3)))
    assert not torch.equal(learned(pyramid).logits, random(pyramid).logits)
    assert MODELS["clam-sb"].Options().subtyping is False
