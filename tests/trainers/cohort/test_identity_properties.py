"""Under any ids, tables, copies, versions and sets, a slide gets its owner's label or training refuses."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random

from featurestore import FeatureStoreError, collect_garbage, exclude_slides, open_store, write_csv
from featurestore_trainers import LabelColumns, Run, train
from featurestore_trainers.cohort import folds

WORLDS = int(os.environ.get("FS_WORLDS", "25"))
# Both name spaces draw from the same few names, so that they overlap as much as they can.
STYLES = [
    [str(n) for n in range(1, 19)],
    [*(f"{n:03}" for n in range(1, 10)), *map(str, range(1, 10))],
    [f"{letter}{n}" for letter in "sP" for n in range(9)],
    [
        "1",
        "2",
        "1.5",
        "2.5",
        "1e5",
        "a",
        "b",
        "a b",
        "a.b",
        "it's",
        "=x",
        "é",
        "ß",
        "李",
        "x_1",
        "x_2",
        "-3",
        "#4",
    ],
]


@dataclass
class World:
    """What is true. Everything is by slide id, except `sites`, which is by patient."""

    patients: dict[str, str]
    files: dict[str, str]
    pictures: dict[str, int]
    labels: dict[str, str]
    sites: dict[str, int]
    is_by_slide: bool

    @classmethod
    def drawn(cls, rng):
        names = rng.choice(STYLES)
        slides, people = rng.sample(names, rng.randint(13, 18)), rng.sample(names, rng.randint(10, 12))
        patients = dict(zip(slides, people + rng.choices(people, k=8), strict=False))
        is_renamed, is_by_slide = rng.random() < 0.4, rng.random() < 0.3
        stems = rng.sample(names, len(slides)) if is_renamed else slides
        files = {s: f"{2019 + rng.randrange(2)}/{stem}.svs" for s, stem in zip(slides, stems, strict=True)}
        pictures = {
            slide: rng.randrange(n + 1) if rng.random() < 0.12 else n for n, slide in enumerate(slides)
        }
        labels = {
            s: "ab"[n % 2 if is_by_slide else people.index(patients[s]) % 2] for n, s in enumerate(slides)
        }
        return cls(patients, files, pictures, labels, {p: n // 2 for n, p in enumerate(people)}, is_by_slide)

    def marks(self, slide, is_grouped):
        site = [("site", self.sites[self.patients[slide]])] if is_grouped else []
        return {("patient", self.patients[slide]), ("picture", self.pictures[slide]), *site}


def build_store(world, rng, ingest, scans):
    """Returns a set at some version, and whether the store was told the patients."""
    for slide, file in world.files.items():
        scans(world.pictures[slide], Path("scans", file))
    is_told = rng.random() < 0.8
    rows = [(f"scans/{file}", s, world.patients[s] if is_told else "") for s, file in world.files.items()]
    write_csv(Path("slides.csv"), ("file", "slide", "patient"), rng.sample(rows, len(rows)))
    assert not ingest([], slide_table="slides.csv").failed
    name, version, folder = "tiny", None, "scans"
    for step in rng.sample(["move", "second set", "level", "gc"], rng.randrange(4)):
        if step == "move":
            folder = shutil.move(folder, "moved")
        elif step == "second set":
            name, version = "second", None
            assert sorted(ingest(folder, name=name).done) == sorted(world.files)
        elif step == "level":
            (before := open_store("fs-store", name)).pin()
            version = before.version
            assert sorted(ingest(folder, name=name, magnifications=[10]).done) == sorted(world.files)
        else:
            collect_garbage("fs-store")
    return open_store("fs-store", name, version), is_told


def write_labels(world, rng, is_told):
    kinds = ["both"] + ["slide"] * is_told + ["patient"] * (is_told and not world.is_by_slide)
    kind, spelling = rng.choice(kinds), rng.choice(["id", "id", "path"])
    headers = {"patient": ["patient", "Subject ID", "pid"], "slide": ["slide", "slide_id", "File Name"]}
    keys = ["patient", "slide"] if kind == "both" else [kind]
    header = [rng.choice(headers[key] + ["id"] * (kind != "both" and spelling == "id")) for key in keys]
    rows = []
    for slide, patient in world.patients.items():
        cells = {"patient": patient, "slide": slide if spelling == "id" else f"D:/x/{world.files[slide]}"}
        rows.append((*(cells[key] for key in keys), world.labels[slide], world.sites[patient]))
    rows = list(dict.fromkeys(rows))
    write_csv(Path("labels.csv"), (*header, "y", "site"), rng.sample(rows, len(rows)))


def write_splits(world, rng):
    """Returns the options, and the slides that are listed for testing."""
    by = rng.choice(["slide", "patient"])
    names = sorted({*world.patients} if by == "slide" else {*world.patients.values()})
    roles = dict(zip(rng.sample(names, len(names)), [2, 2, 1, *[0] * len(names)], strict=False))
    rows = [[name * (roles[name] == column) for column in range(3)] for name in names]
    write_csv(Path("splits_0.csv"), ("train", "val", "test"), rows)
    tested = {s for s, patient in world.patients.items() if roles[s if by == "slide" else patient] == 2}
    return {"splits": "splits_0.csv", "splits_by": rng.choice([by, None])}, tested


def test_every_slide_gets_its_owners_label_and_nobody_crosses_a_boundary(
    quick_ingest, scans, tmp_path, monkeypatch, subtests
):
    splits, inner, outcomes = folds._splits, [], Counter()

    def watched(cases, *arguments):
        made = splits(cases, *arguments)
        inner.extend([[cases[n] for n in part] for part in split] for split in made)
        return made

    monkeypatch.setattr(folds, "_splits", watched)
    monkeypatch.setattr("featurestore_trainers.runs.train.write_results", lambda run: None)
    for seed in range(WORLDS):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        with subtests.test(seed=seed):
            world = World.drawn(rng := Random(seed))
            store, is_told = build_store(world, rng, quick_ingest, scans)
            excluded = rng.sample(sorted(world.files), rng.randrange(2))
            exclude_slides("fs-store", excluded)
            store = store.at_version(store.version)
            for attempt in range(4):
                write_labels(world, rng, is_told)
                options, tested = write_splits(world, rng) if rng.random() < 0.5 else ({"folds": 2}, None)
                is_grouped = tested is None and rng.random() < 0.5
                columns = LabelColumns("y", group_by="site" if is_grouped else None)
                inner.clear()
                try:
                    train("linear", store, "labels.csv", f"run{attempt}", columns, verbose=False, **options)
                except FeatureStoreError:
                    outcomes["refused"] += 1
                    continue
                outcomes["trained"] += 1
                check(world, Run(f"run{attempt}"), inner, is_grouped, tested, set(excluded))
    assert outcomes["trained"] > 2 * outcomes["refused"] > 0


def check(world, run, inner, is_grouped, tested, excluded):
    used = [slide for case in run.patients.values() for slide in case.slides]
    assert len(set(used)) == len(used) and not excluded & set(used)
    assert tested is not None or set(used) == world.files.keys() - excluded
    for case in run.patients.values():
        assert {(world.patients[s], world.labels[s]) for s in case.slides} == {(case.patient, case.label)}
    outer = [
        [[run.patients[name] for name in side] for side in (fold.train, fold.validation, fold.test)]
        for fold in run.settings.folds
    ]
    for sides in outer + inner:
        marks = [
            {m for case in side for s in case.slides for m in world.marks(s, is_grouped)} for side in sides
        ]
        assert sum(map(len, marks)) == len(set().union(*marks))
    if tested is not None:
        found = {slide for case in outer[0][2] for slide in case.slides}
        assert found >= tested - excluded
        assert {world.patients[slide] for slide in found} <= {world.patients[slide] for slide in tested}
