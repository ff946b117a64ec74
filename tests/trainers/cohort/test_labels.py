import csv
import gzip
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import FeatureStoreError, UsageError
from featurestore_trainers import Case, LabelColumns, Labels, SlideRule, match_cohort, read_labels
from helpers import write_rows

SURVIVAL = LabelColumns(time="months", event="dead")
CLEAN = "patient,months,dead\n007,12.5,1\n7,1200,0\nNA,0,1\nZoë,3.25,0\n"
EXPECTED = [("007", 12.5, True), ("7", 1200, False), ("NA", 0, True), ("Zoë", 3.25, False)]


def outcomes(path, columns=SURVIVAL):
    return [(patient.id, patient.time, patient.event) for patient in read_labels(path, columns).patients]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200").encode(),
        CLEAN.replace("1200", '"1,200"').encode(),
        CLEAN.replace(",", " , ").replace("patient", "Patient ID").replace("months", "MONTHS").encode(),
        ("Study 4, export of 2 May\n\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
        CLEAN.replace(",1\n", ",Dead\n").replace(",0\n", ",alive\n").encode(),
        CLEAN.replace(",1\n", ",1.0\n").replace(",0\n", ",FALSE\n").encode(),
        (CLEAN + CLEAN).encode(),
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, saved):
    (tmp_path / "t.csv").write_bytes(saved)
    assert outcomes(tmp_path / "t.csv") == EXPECTED


def test_packed_and_typed_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
        archive.writestr("__MACOSX/._t.csv", "x")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    pq.write_table(
        pa.table(list(zip(*EXPECTED, strict=True)), ["patient", "months", "dead"]), tmp_path / "t.parquet"
    )
    for path in tmp_path.iterdir():
        assert outcomes(path) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient,months,dead\na,1,1\na,2,1\n", "rows of a disagree: 1.0 in row 2 and 2.0 in row 3"),
        ("patient,months,dead\na,1,2\n", "row 2, column 'dead': '2' is not 0 or 1"),
        ("patient,months,dead\na,soon,1\n", "'soon' is not a number"),
        ("patient,months,dead\na,1,5,1\n", "row 2 has more cells"),
        ('patient,months,dead\na,"1,234",1\nb,987,1\n', "could be a decimal or thousands"),
        ("patient;months;dead\na;1.234;1\nb;987;1\n", "could be a decimal or thousands"),
        ("patient;months;dead\na;1,5;1\nb;2.5;1\n", "not a number like the others"),
        ("patient,month,dead\na,1,1\n", "no column 'months'. Nearest: month"),
        ("patient,months,months,dead\na,1,2,1\n", "2 columns named"),
        ("who,months,dead\na,1,1\n", "`patient_column`"),
        ('patient,months,dead\n"a,1,1\nb,2,1\n', "quote"),
        ("patient,slide,months,dead\na,s,1,1\nb,s.svs,1,1\n", "two patients"),
        ("patient,months,dead\n", "no rows"),
        ("", "no header"),
    ],
)
def test_a_doubtful_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(FeatureStoreError, match=message):
        outcomes(tmp_path / "t.csv")


def test_polarity_is_never_guessed(tmp_path):
    path = write_rows(
        tmp_path / "t.csv",
        ["id", "months", "dead", "alive", "word"],
        ["a", 1, 1, 0, "Dead"],
        ["b", 2, 0, 1, "Alive"],
    )
    assert outcomes(path) == outcomes(path, LabelColumns(time="months", censored="alive"))
    with pytest.raises(FeatureStoreError, match="as `event`"):
        outcomes(path, LabelColumns(time="months", censored="word"))
    for wrong in ({"time": "t"}, {"time": "t", "event": "e", "censored": "c"}, {"event": "e"}):
        with pytest.raises(UsageError):
            LabelColumns(**wrong)


def test_dirty_times_are_left_out_and_zero_is_kept(tmp_path):
    rows = [("a", -7, 1), ("b", 0, 1), ("c", "", 1), ("d", 3, "[Not Available]")]
    table = read_labels(write_rows(tmp_path / "t.csv", ("id", "months", "dead"), *rows), SURVIVAL)
    assert table.left_out == {"negative time": ["a"], "no time": ["c"], "no status": ["d"]}
    assert [patient.id for patient in table.patients] == ["b"]


def test_spellings_of_a_class_are_one_class(tmp_path):
    labels = ["LUAD", "luad ", "LUAD", "1", "1.0", "None", "NA"]
    path = write_rows(tmp_path / "t.csv", ("id", "y"), *enumerate(labels))
    assert [p.label for p in read_labels(path, LabelColumns("y")).patients] == ["LUAD"] * 3 + [
        "1",
        "1",
        "None",
    ]


@pytest.mark.parametrize(
    ("where", "kept"), [(["y=A|b"], "12"), (["y!=a"], "23"), (["y~DUCT"], "3"), (["age>=50", "age<70"], "2")]
)
def test_where(tmp_path, where, kept):
    path = write_rows(
        tmp_path / "t.csv", ("id", "y", "age"), (1, "a", 40), (2, "b", 50), (3, '"Ductal, NOS"', 70)
    )
    assert "".join(p.id for p in read_labels(path, LabelColumns("y", where=tuple(where))).patients) == kept


@given(
    st.lists(
        st.text("ab=+-@,;\"' é0", min_size=1).map(str.strip).filter(lambda t: t.strip("'")),
        min_size=1,
        unique=True,
    )
)
def test_the_clean_table_reads_back_and_holds_no_formula(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("clean") / "clean.csv"
    ids = [name for name in ids if not name.startswith("'")] or ["a"]
    Labels("", True, [Case(name, time=1.5, event=True) for name in ids], {}, 0, 0).write(path)
    assert outcomes(path, None) == [(name, 1.5, True) for name in sorted(ids)]
    assert not any(row[0].startswith(("=", "+", "@")) for row in csv.reader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "patients", "deaths", "left_out", "zeros"),
    [
        ("clinical_COAD_2025.tsv", 458, 102, 3, 21),
        ("clinical_LUSC_2019.tsv", 504, 220, 6, 1),
        ("data_clinical_patient.txt", 185, 100, 0, 1),
    ],
)
def test_real_clinical_files_need_no_options(data, name, patients, deaths, left_out, zeros):
    table = read_labels(data / "tables" / name)
    assert (table.patients_in_table, table.events_in_table) == (patients, deaths)
    assert len(table.patients) == patients - left_out
    assert sum(patient.time == 0 for patient in table.patients) == zeros
    assert all(patient.id.startswith("TCGA-") for patient in table.patients)


def test_the_cdr_workbook(data):
    path = data / "tables/TCGA-CDR-SupplementalTableS1.xlsx"
    table = read_labels(path)
    assert (table.patients_in_table, table.events_in_table, len(table.left_out["no status"])) == (
        11160,
        3622,
        9,
    )
    ductal = read_labels(path, LabelColumns(endpoint="pfi", where=("type=BRCA", "histological_type~ductal")))
    assert (
        "PFI.time" in ductal.understood and 700 < len(ductal.patients) < 800 and ductal.left_out["redacted"]
    )


def test_gdcs_middle_generation_and_its_follow_up_file(tmp_path):
    rows = ["case_id case_submitter_id vital_status days_to_death days_to_last_follow_up"]
    rows += [
        "u1 TCGA-AA-0001 Dead 90 10",
        "u2 TCGA-AA-0002 Alive '-- 30.0",
        "u3 TCGA-AA-0003 Alive '-- '--",
    ] * 2
    (tmp_path / "clinical.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    assert outcomes(tmp_path / "clinical.tsv", None) == [
        ("TCGA-AA-0001", 90, True),
        ("TCGA-AA-0002", 30, False),
    ]
    (tmp_path / "follow_up.tsv").write_text(
        "cases.submitter_id\tfollow_ups.days_to_follow_up\nTCGA-AA-0003\t55\n"
    )
    assert outcomes(tmp_path / "clinical.tsv", None)[2] == ("TCGA-AA-0003", 55, False)


def test_gdcs_other_diagnoses_do_not_label_a_patient(data):
    table = read_labels(data / "tables/clinical_COAD_2025.tsv", LabelColumns("primary_diagnosis"))
    assert (len(table.patients), list(table.left_out)) == (456, ["no label"])


def test_tcga_slides_join_by_barcode_without_frozen_or_normal_ones():
    slides = [
        f"TCGA-AA-0001-{tail}.UUID" for tail in ("01Z-00-DX1", "01Z-00-DX2", "01A-01-TS1", "11A-01-TS1")
    ]
    patients = [Case("TCGA-AA-0001", label="a"), Case("TCGA-AA-0002", label="a")]
    cohort = match_cohort(patients, [*slides, "other"])
    assert cohort.patients[0].slides == tuple(slides[:2])
    assert [len(ids) for ids in cohort.slides_left_out.values()] == [1, 1, 1]
    assert cohort.patients_left_out == {"no slide in the set": ["TCGA-AA-0002"]}
    assert len(match_cohort(patients, slides, SlideRule(True, True)).patients[0].slides) == 4
    assert match_cohort(patients, slides, SlideRule(first_slide_only=True)).patients[0].slides == (slides[0],)


def test_slides_join_as_text_with_or_without_extensions(tmp_path):
    names = ["007", "1e5.svs", "dir/a.1.SVS", "B.h5", "absent"]
    table = read_labels(
        write_rows(tmp_path / "t.csv", ("slide_id", "y"), *[(n, "x") for n in names]), LabelColumns("y")
    )
    cohort = match_cohort(table.patients, ["007", "7", "1e5", "a.1", "a.2", "b"])
    assert sorted(slide for patient in cohort.patients for slide in patient.slides) == [
        "007",
        "1e5",
        "a.1",
        "b",
    ]


def test_na_is_a_patient_and_a_blank_patient_is_not_guessed(tmp_path):
    rows = [("NA", "a", 1), ("NA", "b", 1), ("", "c", 1), ("Zoe\u0308", "Zo\u00eb", 0)]
    table = read_labels(write_rows(tmp_path / "t.csv", ("patient", "slide", "y"), *rows), LabelColumns("y"))
    cohort = match_cohort(table.patients, ["a", "b", "c", "Zoe\u0308"])
    assert [(p.id, p.slides) for p in cohort.patients] == [("NA", ("a", "b")), ("Zo\u00eb", ("Zoe\u0308",))]
    assert table.left_out == {"no id": ["row 4"]}
