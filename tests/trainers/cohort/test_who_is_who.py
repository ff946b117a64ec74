"""Every slide gets its owner's label, and nobody lies on two sides of a fold."""

import json
import shutil
from itertools import zip_longest
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest

from featurestore import FeatureStoreError, Roster, collect_garbage, open_store, remove_slides
from featurestore_trainers import LabelColumns, match_cohort, read_labels
from helpers import assert_apart, bags_store, read_rows, refused, slides_by_case, succeeded, write_rows
from made_stores import store_of

OWNERS = {"1": "1", "2": "1", "3": "2", "4": "3", "5": "4", "6": "4"}
TRAIN = ["train", "linear", "--labels", "labels.csv", "--target", "y", "--out", "run"]


@pytest.fixture
def numbered(quick_ingest, scans, here):
    """Slides 1 to 6 of patients 1 to 4, whose label is their number's parity."""
    for slide in OWNERS:
        scans(int(slide), here / f"slides/{slide}.svs")
    quick_ingest("slides", slide_table=write_rows(here / "slides.csv", ("slide", "patient"), *OWNERS.items()))
    write_rows(here / "labels.csv", ("patient", "y"), *[(n, n % 2) for n in range(1, 5)])


def test_a_patient_gets_their_own_slides_and_not_the_slide_of_their_number(numbered, fs):
    succeeded(fs(*TRAIN, "--folds", 2))
    expected = {"1": ["1", "2"], "2": ["3"], "3": ["4"], "4": ["5", "6"]}
    assert slides_by_case("run") == expected
    succeeded(fs("predict", "run", "--labels", "labels.csv", "-o", "p.csv"))
    assert {row["patient"]: row["slides"].split("|") for row in read_rows("p.csv")} == expected


def test_names_that_could_be_slides_or_patients_are_refused(numbered, fs, here):
    write_rows(here / "splits_0.csv", ("train", "val"), (1, 3), (2, 4))
    refused(fs(*TRAIN, "--splits", "splits_0.csv"), "--splits-by")
    succeeded(fs(*TRAIN, "--splits", "splits_0.csv", "--splits-by", "patient"))
    assert {row["patient"] for row in read_rows("run/predictions.csv")} == {"3", "4"}
    write_rows(here / "labels.csv", ("id", "y"), *[(n, n % 2) for n in range(1, 5)])
    refused(fs(*TRAIN[:-1], "other", "--folds", 2), "--patient-column")


def test_an_earlier_version_keeps_its_records_until_gc_drops_it(numbered, fs, quick_ingest):
    succeeded(fs(*TRAIN, "--folds", 2))
    before = open_store("fs-store")
    records, thumbnail = before.records, before.record("3").thumbnail
    quick_ingest("slides", magnifications=[10])
    remove_slides(open_store("fs-store"), ["3"])
    collect_garbage("fs-store")
    earlier = open_store("fs-store", version=before.version)
    assert (earlier.patients, earlier.records, earlier.record("3").thumbnail) == (OWNERS, records, thumbnail)
    shutil.rmtree("run/fold-1")
    succeeded(fs(*TRAIN, "--folds", 2))
    collect_garbage("fs-store", forget_runs=True)
    assert not any(thumbnail in path.read_bytes() for path in Path("fs-store").rglob("data/*"))


def test_an_id_that_passes_to_another_scan_does_not_take_its_patient_along(
    numbered, quick_ingest, scans, here
):
    version = open_store("fs-store").version
    remove_slides(open_store("fs-store"), ["3", "4"])
    for slide in (3, 4):
        scans(10 + slide, here / f"later/{slide}.svs")
    quick_ingest("later", slide_table=write_rows(here / "later.csv", ("slide", "patient"), (3, "new")))
    assert [open_store("fs-store").patients.get(slide) for slide in "34"] == ["new", None]
    assert open_store("fs-store", version=version).patients == OWNERS


def box(path, right, bottom):
    path.parent.mkdir(exist_ok=True)
    corners = [[0, 0], [right, 0], [right, bottom], [0, bottom], [0, 0]]
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [corners]}))


def facts(name):
    store = open_store("fs-store", name)
    return {s: (r.patient, r.mpp, store.keys(s, 20).tolist()) for s, r in store.records.items()}


def test_what_is_said_for_one_set_holds_for_the_next_even_after_a_move(quick_ingest, scans, here):
    scans(0, here / "scans/2019/1.svs")
    scans(1, here / "scans/2020/1.svs")
    box(here / "masks/m.json", 512, 256)
    rows = [
        ("scans/2019/1.svs", "early", "P", 0.25, ""),
        ("scans/2020/1.svs", "late", "P", "", "masks/m.json"),
    ]
    quick_ingest(
        [], slide_table=write_rows(here / "t.csv", ("file", "slide", "patient", "mpp", "mask"), *rows)
    )
    shutil.rmtree("masks")
    shutil.move("scans", "moved")
    assert quick_ingest("moved", name="second").failed == {}
    assert facts("second") == facts("tiny")
    assert facts("second")["early"][:2] == ("P", 0.25) and facts("second")["late"][2] == [[0, 0], [1, 0]]
    quick_ingest(
        "moved",
        name="second",
        slide_table=write_rows(here / "t.csv", ("file", "patient"), ("2020/1.svs", "Q")),
    )
    assert open_store("fs-store", "tiny").patients == {"early": "P", "late": "Q"}


def test_only_a_new_statement_about_the_same_thing_replaces_the_old(quick_ingest, scans, here):
    scans(0, here / "slides/a.svs")
    scans(1, here / "slides/b.svs")
    box(here / "masks/b.json", 768, 256)
    box(here / "regions/b.json", 256, 640)
    quick_ingest("slides/a.svs", mpp=0.25, force_mpp=True)
    quick_ingest("slides", masks="masks", mpp=0.4)
    quick_ingest("slides", regions="regions")
    assert facts("tiny")["a"][1] == 0.25 and facts("tiny")["b"][2] == [[0, 0]]
    assert quick_ingest(
        "slides", slide_table=write_rows(here / "t.csv", ("slide", "mpp"), ("a", "none"))
    ).done == ["a"]
    assert facts("tiny")["a"][1] == 0.5


def test_a_scale_corrected_for_one_set_is_not_trained_on_in_another(numbered, fs, quick_ingest):
    quick_ingest("slides/2.svs", name="second", mpp=0.25, force_mpp=True)
    assert "scale was corrected" in succeeded(fs(*TRAIN, "--folds", 2, "--set", "tiny")).stderr
    assert slides_by_case("run")["1"] == ["1"]
    assert quick_ingest("slides").done == ["2"] and facts("tiny")["2"] == facts("second")["2"]


def test_an_excluded_slide_leaves_training_in_every_set_and_can_return(numbered, fs, quick_ingest):
    succeeded(fs("exclude", "2.svs", "--reason", "folded"))
    quick_ingest("slides", name="second")
    assert "folded" in fs("status", "--set", "second").stdout
    succeeded(fs(*TRAIN, "--folds", 2, "--set", "second"))
    assert slides_by_case("run")["1"] == ["1"] and len(open_store("fs-store", "tiny").read("2", 20))
    succeeded(fs("exclude", "2", "--undo"))
    assert open_store("fs-store", "tiny").excluded == {}
    refused(fs("exclude", "22"), "Nearest: 2")


@pytest.mark.parametrize(
    ("name", "column"),
    [("11BR{:03}-2{}", "note"), ("01CO{:03}-2{}", "note")]
    + [("scan{1}{0:02}", column) for column in ("subject_id", "participant_id", "PatientID", "pid")],
)
def test_patients_are_found_in_barcodes_and_under_their_usual_headers(fs, here, name, column):
    owners = {name.format(n, copy): n for n in range(12) for copy in range(3)}
    bags_store("fs-store", list(owners))
    rows = [(slide, "" if column == "note" else f"x{n}", n % 2) for slide, n in owners.items()]
    write_rows(here / "labels.csv", ("slide_id", column, "y"), *rows)
    succeeded(fs(*TRAIN))
    assert len(slides_by_case("run")) == 12
    assert_apart("run", owners.get)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("P{:02}_{}", "note"),
        ("patient_{:03}_node_{}", "note"),
        ("S19-{:04}-A{}", "note"),
        ("scan{1}{0:02}", "wer"),
    ],
)
def test_training_asks_where_slides_seem_to_share_unknown_patients(fs, here, name, column):
    owners = {name.format(n, copy): n for n in range(12) for copy in range(3)}
    bags_store("fs-store", list(owners))
    rows = [(slide, "" if column == "note" else f"x{n}", n % 2) for slide, n in owners.items()]
    write_rows(here / "labels.csv", ("slide", column, "y"), *rows)
    refused(ended := fs(*TRAIN), "--slides-are-patients")
    option, value = ended.stderr.partition("patients, give ")[2].partition(", or add")[0].split(" ", 1)
    succeeded(fs(*TRAIN, option, value.strip("'")))
    assert len(slides_by_case("run")) == 12
    succeeded(fs(*TRAIN[:-1], "own", "--slides-are-patients"))
    assert len(slides_by_case("own")) == 36


@pytest.mark.parametrize("name", ["demo-{n:02}", "{y}_{n:03}", "S{year}-{n:04}", "{hex:032x}"])
def test_ordinary_ids_and_columns_raise_no_doubt(here, name):
    rng = np.random.default_rng(0)
    rows = [
        (name.format(n=n, y="ab"[n % 2], year=19 + n % 3, hex=int(rng.integers(2**63)) ** 2), n % 2, *more)
        for n, more in enumerate(zip(rng.integers(30, 90, 120), rng.integers(20, size=120), strict=True))
    ]
    table = read_labels(
        write_rows(here / "t.csv", ("slide", "y", "age", "site_id"), *rows), LabelColumns("y")
    )
    assert table.suspicions == []


def test_an_outside_store_with_the_same_slide_ids_keeps_its_own_patients(
    numbered, fs, quick_ingest, scans, here
):
    succeeded(fs(*TRAIN, "--folds", 2))
    for slide in "1234":
        scans(10 + int(slide), here / f"theirs/{slide}.svs")
    table = write_rows(here / "theirs.csv", ("slide", "patient"), *zip("1234", "4321", strict=True))
    quick_ingest("theirs", "with", slide_table=table)
    quick_ingest("theirs", "without")
    for store, patients in (("with", "4321"), ("without", "1234")):
        succeeded(fs("predict", "run", "--store", store, "-o", "p.csv"))
        rows = sorted((row["slides"], row["patient"], row["seen_in_training"]) for row in read_rows("p.csv"))
        assert rows == list(zip("1234", patients, "0000", strict=True))
    succeeded(fs("predict", "run", "--store", "with", "--shared-ids", "-o", "p.csv"))
    assert {row["seen_in_training"] for row in read_rows("p.csv")} == {"1"}


def seen(path="p.csv"):
    return {row["patient"] for row in read_rows(path) if row["seen_in_training"] == "1"}


def test_seen_means_learned_from_by_the_folds_in_use(numbered, fs, tiny_encoder, here):
    write_rows(
        here / "labels.csv", ("patient", "slide", "y"), *[(f"p{p}", s, int(p) % 2) for s, p in OWNERS.items()]
    )
    write_rows(here / "splits_0.csv", ("train", "test"), ("p1", "p3"), ("p2", "p4"))
    succeeded(fs(*TRAIN, "--splits", "splits_0.csv"))
    assert "On 2 new patients" in fs("predict", "run", "--labels", "labels.csv", "-o", "p.csv").stdout
    assert seen() == {"p1", "p2"}
    shutil.copy("slides/1.svs", "trained.svs")
    shutil.copy("slides/4.svs", "tested.svs")
    succeeded(fs("predict", "run", "trained.svs", "tested.svs", "--encoder", tiny_encoder, "-o", "p.csv"))
    assert seen() == {"trained"}
    succeeded(fs(*TRAIN[:-1], "folds", "--folds", 2))
    succeeded(fs("predict", "folds", "--fold", 1, "--labels", "labels.csv", "-o", "p.csv"))
    assert seen() == {row["patient"] for row in read_rows("folds/predictions.csv") if row["fold"] == "0"}


def test_a_row_applies_to_the_file_that_it_names(quick_ingest, scans, here):
    scans(0, here / "2019/1.svs")
    scans(1, here / "2020/1.svs")
    table = write_rows(
        here / "t.csv", ("file", "slide", "patient", "mpp"), ("2019/1.svs", "early", "P", 0.25)
    )
    quick_ingest("2020", slide_table=table)
    assert [(s, r.patient, r.mpp) for s, r in open_store("fs-store").records.items()] == [("1", None, 0.5)]
    quick_ingest(scans(0, here / "scratch/1.svs"), "of-a-copy", slide_table=table)
    assert open_store("of-a-copy").patients == {"early": "P"}
    shutil.rmtree("2019")
    with pytest.raises(FeatureStoreError, match="which does not exist"):
        quick_ingest("2020", "doubtful", slide_table=table)


def test_a_label_applies_to_the_file_that_it_names(quick_ingest, scans, here):
    scans(0, here / "2019/1.svs")
    scans(1, here / "2019/2.svs")
    quick_ingest("2019")
    rows = [("D:\\x\\2020\\1.svs", "a"), ("D:\\x\\2019\\2.svs", "b")]
    table = read_labels(
        write_rows(here / "t.csv", ("file", "y"), *rows), LabelColumns("y"), open_store("fs-store")
    )
    assert [(case.slides, case.label) for case in table.patients] == [(("2",), "b")]


def test_a_copy_of_imported_features_crosses_no_boundary(fs, here):
    original = bags_store("original", [f"s{n}" for n in range(16)])
    bags = {f"s{n}": original.read(f"s{n % 8}") for n in range(16)}
    store_of(here / "fs-store", {slide: {20: (bag.uv, bag.features)} for slide, bag in bags.items()}, 6)
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", n % 2) for n in range(16)])
    rows = [("s2", "s8", "s0"), ("s3", "s4", "s1"), ("s9", "", ""), ("s12", "", "")]
    write_rows(here / "splits_0.csv", ("train", "val", "test"), *rows)
    for out, options in (("drawn", ["--folds", 4]), ("given", ["--splits", "splits_0.csv"])):
        succeeded(fs(*TRAIN[:-1], out, *options))
        assert_apart(out, lambda slide: int(slide[1:]) % 8)


def test_early_stopping_holds_whole_groups_out(fs, here, monkeypatch):
    from featurestore_trainers import MODELS

    bags_store("fs-store", [f"s{n}" for n in range(48)])
    write_rows(here / "labels.csv", ("slide", "y", "site"), *[(f"s{n}", n % 2, n // 4) for n in range(48)])
    forward, calls = MODELS["abmil"].forward, []

    def watched(model, pyramid):
        calls.append((model, model.training, {int(slide[1:]) // 4 for slide in pyramid.top.slide_ids}))
        return forward(model, pyramid)

    monkeypatch.setattr(MODELS["abmil"], "forward", watched)
    succeeded(fs("train", "abmil", *TRAIN[2:], "--group-by", "site", "--epochs", 1, "-O", "patience=1"))
    for model in {model for model, _, _ in calls}:
        fitted, held_out = (
            {s for m, t, own in calls if (m, t) == (model, mode) for s in own} for mode in (1, 0)
        )
        assert len(held_out) > 2 and not fitted & held_out


@pytest.mark.parametrize("has_column", [False, True])
def test_a_hospital_is_held_out_under_all_its_codes(fs, here, has_column):
    codes = {
        "BP": 0,
        "BQ": 0,
        "KL": 0,
        "B0": 1,
        "B1": 1,
        "CJ": 2,
        "KO": 2,
        "CZ": 3,
        "KN": 3,
        "A3": 4,
        "AK": 5,
    }
    slides = [f"TCGA-{code}-{n:04}-01Z-00-DX1" for code in codes for n in range(4)]
    bags_store("fs-store", slides)
    rows = [(slide, slide[5:7], n % 2) for n, slide in enumerate(slides)]
    write_rows(here / "labels.csv", ("slide", "site" if has_column else "other", "y"), *rows)
    succeeded(fs(*TRAIN, "--group-by", "site"))
    assert_apart("run", lambda slide: codes[slide[5:7]])


def test_labels_that_differ_within_a_patient_give_a_prediction_a_slide(fs, here):
    kinds = {"01Z-00-DX1": "tumour", "11A-01-TS1": "normal"}
    labels = {f"TCGA-AA-{n:04}-{tail}": kind for n in range(10) for tail, kind in kinds.items()}
    bags_store("fs-store", {slide: 5 * (kind == "tumour") for slide, kind in labels.items()})
    write_rows(here / "labels.csv", ("slide", "y"), *labels.items())
    assert "one prediction a slide" in succeeded(fs(*TRAIN)).stderr
    assert_apart("run", lambda slide: slide[:12])
    succeeded(fs("predict", "run", "-o", "p.csv"))
    for rows in (read_rows("run/predictions.csv"), read_rows("p.csv")):
        assert {row["slide"]: row["prediction"] for row in rows} == labels
        assert all(row["patient"] == row["slide"][:12] for row in rows)
    assert json.loads(Path("run/metrics.json").read_text())["resampled_units"] == 10
    refused(fs(*TRAIN[:-1], "other", "--by", "patient"), "disagree")


SIDES = ("train", "validation", "test")
ROLES = {n: "train" if n < 107 else "validation" if n < 109 else "test" for n in range(100, 112)}


def columns_of_ids(names, ending):
    ids = [[f"{n}{ending * (role != 'train')}" for n in ROLES if ROLES[n] == role] for role in SIDES]
    return [names, *zip_longest(*ids, fillvalue=""), ("999", "", "")]


FLAGS = [("", "train", "val", "test"), *[(n, *(int(ROLES[n] == role) for role in SIDES)) for n in ROLES]]


@pytest.mark.parametrize(
    "rows",
    [columns_of_ids(("train", "val", "test"), ".0"), columns_of_ids(SIDES, ""), [*FLAGS, (999, 1, 0, 0)]],
    ids=["floats", "validation", "ones and zeros"],
)
def test_split_files_as_pandas_writes_them(fs, here, rows):
    bags_store("fs-store", list(map(str, ROLES)))
    write_rows(here / "labels.csv", ("slide", "y"), *[(n, n % 2) for n in ROLES])
    ended = succeeded(fs(*TRAIN, "--splits", write_rows(here / "splits_0.csv", *rows)))
    assert {int(row["patient"]): row["role"] for row in read_rows("run/folds.csv")} == ROLES
    assert "1 of 13 ids match nobody" in ended.stderr and "999" in ended.stderr


def test_a_name_with_decomposed_accents_is_found(fs, quick_ingest, scans, here):
    typed, saved = (normalize(form, "biópsia") for form in ("NFC", "NFD"))
    quick_ingest(scans(0, here / f"{saved}.svs"))
    assert len(open_store("fs-store").read(typed, 20)) and open_store("fs-store").record(typed).thumbnail
    succeeded(fs("query", typed))
    assert quick_ingest(shutil.move(f"{saved}.svs", f"{typed}.svs")).unchanged == [saved]
    succeeded(fs("remove", typed))
    assert not open_store("fs-store").records


def test_a_new_scan_in_a_staging_folder_does_not_take_the_last_ones_id(quick_ingest, scans, here):
    table = write_rows(here / "t.csv", ("file", "slide", "patient", "mpp"), ("in/1.svs", "first", "A", 0.25))
    quick_ingest(scans(0, here / "in/1.svs"), slide_table=table)
    quick_ingest(scans(1, here / "in/1.svs"))
    assert {s: own[:2] for s, own in facts("tiny").items()} == {"1": (None, 0.5), "first": ("A", 0.25)}


def test_a_folder_that_both_sides_know_tells_files_apart_at_any_depth(quick_ingest, scans, here):
    scans(0, here / "2020/HE/1.svs")
    scans(1, here / "2020/HE/2.svs")
    rows = [("D:\\2020\\HE\\1.svs", "A"), ("D:\\2019\\HE\\2.svs", "B")]
    quick_ingest("2020", slide_table=write_rows(here / "t.csv", ("file", "patient"), *rows))
    table = read_labels(
        write_rows(here / "t.csv", ("file", "y"), *rows), LabelColumns("y"), open_store("fs-store")
    )
    assert open_store("fs-store").patients == {"1": "A"} and [case.slides for case in table.patients] == [
        ("1",)
    ]


def test_a_correction_outlasts_an_interruption_and_a_new_id(numbered, quick_ingest, here, monkeypatch):
    shutil.move("slides", "moved")
    table = write_rows(here / "t.csv", ("slide", "patient", "mpp"), (2, "4.0", 0.25))
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patched.setattr("featurestore.ingest.run.open_pool", lambda *_: 1 / 0)
        quick_ingest("moved", slide_table=table)
    quick_ingest("moved")
    quick_ingest("moved", slide_table=write_rows(here / "t.csv", ("file", "slide"), ("2.svs", "renamed")))
    assert facts("tiny")["renamed"] == facts("tiny")["2"] and facts("tiny")["2"][1] == 0.25
    assert open_store("fs-store").roster.slides_of("4") == ["2", "5", "6", "renamed"]


def test_exporting_again_carries_corrections(numbered, fs):
    succeeded(fs("export", "copy", "--format", "store"))
    succeeded(fs("exclude", 2))
    succeeded(fs("export", "copy", "--format", "store", "--overwrite"))
    assert (open_store("copy").patients, list(open_store("copy").excluded)) == (OWNERS, ["2"])


def cases_in(roster, *rows, **columns):
    table = read_labels(write_rows(Path("t.csv"), *rows), LabelColumns("y", **columns), roster)
    return table, {case.id: case.slides for case in match_cohort(table, roster).patients}


@pytest.mark.parametrize(("name", "copies"), [("P{:03}_{:02}", 12), ("stain{1}_P{0:03}", 2)])
def test_many_cores_and_trailing_patients_are_doubted(here, name, copies):
    labels = {name.format(n, copy): n % 2 for n in range(20) for copy in range(copies)}
    assert cases_in(Roster(labels), ("slide", "y"), *labels.items())[0].suspicions


def test_slides_added_without_a_table_are_doubted_beside_their_siblings(here):
    labels = {f"P{n:03}_{part}": n % 2 for n in range(20) for part in "ab"}
    roster = Roster(labels, {slide: slide[:4] for slide in labels if slide.endswith("a")})
    assert cases_in(roster, ("slide", "y"), *labels.items())[0].suspicions
    assert len(cases_in(roster, ("slide", "y"), *labels.items(), patient_pattern="(.+)_")[1]) == 20


def test_the_columns_that_the_set_knows_are_the_ones_used(here):
    roster = Roster(["a_HE", "a_IHC", "b"], {"a_HE": "A", "a_IHC": "A"})
    rows = [("patient", "sample_id", "stain", "y"), ("A", "a_HE", "HE", 1), ("A", "a_IHC", "IHC", 1)]
    assert cases_in(roster, *rows, where=("stain=HE",))[1] == {"A": ("a_HE",)}
    assert cases_in(roster, ("case_id", "mrn", "y"), ("A", 7, 1), ("b", 8, 0))[1] == {
        "A": ("a_HE", "a_IHC"),
        "b": ("b",),
    }
    rows = [("subject", "case_id", "slide", "y"), ("S", 1, "a_HE", 1), ("S", 2, "b", 1)]
    assert cases_in(roster, *rows)[1] == {"S": ("a_HE", "b")}


def test_a_stated_patient_beats_a_barcode_and_normal_tissue_takes_no_patients_label(here):
    swapped, normal = "TCGA-AA-0000-01Z-00-DX1", "TCGA-AA-0099-11A-01-TS1"
    roster = Roster([swapped, normal], {swapped: "TCGA-AA-0099"})
    rows = [("patient", "y"), ("TCGA-AA-0000", "a"), ("TCGA-AA-0099", "b")]
    assert cases_in(roster, *rows)[1] == {"TCGA-AA-0099": (swapped,)}
    assert cases_in(roster, *rows, by="slide")[1] == {swapped: (swapped,)}


def test_codes_are_joined_beside_other_cohorts_sites(here):
    rows = [("TCGA-BP-0001", "BP", 0), ("TCGA-KL-0001", "KL", 1), ("C3L-00001", "CPTAC", 0)]
    table = read_labels(
        write_rows(here / "t.csv", ("patient", "site", "y"), *rows), LabelColumns("y", group_by="site")
    )
    assert [case.group for case in table.patients] == ["CPTAC", "MSKCC", "MSKCC"]


@pytest.mark.parametrize("option", [["--patient-pattern", "(.+)_"], ["--patient-column", "pt"]])
def test_other_slides_of_training_patients_are_seen_by_the_runs_own_rule(fs, here, option):
    for seed, (store, parts) in enumerate([("fs-store", "ab"), ("later", "cd")]):
        rows = [(f"P{n:03}_{part}", f"P{n:03}", n % 2) for n in range(12) for part in parts]
        bags_store(store, [row[0] for row in rows], seed=seed)
        write_rows(here / ("later.csv" if seed else "labels.csv"), ("slide", "pt", "y"), *rows)
    succeeded(fs(*TRAIN, *option))
    succeeded(fs("predict", "run", "--store", "later", "--labels", "later.csv", "-o", "p.csv"))
    assert len(seen()) == len(read_rows("p.csv")) == 12
