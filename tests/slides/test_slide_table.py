"""What users say about their slides: tables, masks and regions."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore import FeatureStoreError, SlideError, open_store
from featurestore.ingest import plan_ingest
from featurestore.slides.slide import Slide
from featurestore.slides.slide_table import SlideTable
from featurestore.tissue.user_masks import draw_user_mask
from helpers import write_rows

OUTER, HOLE = (0, 0, 1024, 768), (512, 256, 768, 512)
MARKED = {(u, v) for u in range(4) for v in range(3)} - {(2, 1)}


def ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def feature(name, *rings):
    geometry = {"type": "Polygon", "coordinates": [ring(*box) for box in rings]}
    return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}


def asap(group, box):
    corners = "".join(f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(ring(*box)))
    return (
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>{corners}</Coordinates></Annotation>'
    )


OUTLINES = {
    "holed.geojson": json.dumps({"type": "FeatureCollection", "features": [feature("Tumor", OUTER, HOLE)]}),
    "ignored.json": json.dumps([feature("Ignore*", HOLE), feature("Tumor", OUTER)]),
    "camelyon.xml": f"<ASAP_Annotations>{asap('_2', HOLE)}{asap('_0', OUTER)}</ASAP_Annotations>",
}


def keys(store, slide):
    return set(map(tuple, open_store(store).keys(slide, 20).tolist()))


def test_masks_replace_the_tissue_and_regions_limit_it(ingest, ingested, slides, tmp_path):
    masks, store = tmp_path / "masks", tmp_path / "store"
    masks.mkdir()
    for name, text in OUTLINES.items():
        (masks / name).write_text(text)
    picture = np.zeros((325, 450), np.uint8)
    picture[:192, :256], picture[64:128, 128:192] = 1, 0
    PIL.Image.fromarray(picture).save(masks / "Ones.png")
    PIL.Image.fromarray(picture * 255).convert("RGB").save(masks / "lossy.jpg")
    tifffile.imwrite(masks / "tiled_mask.tif", picture.repeat(4, 0).repeat(4, 1), tile=(256, 256))
    names = ["holed", "ignored", "camelyon", "ones", "lossy", "tiled"]
    for name in [*names, "without"]:
        shutil.copy(slides / "a.svs", tmp_path / f"{name}.svs")
    found = keys(ingested, "a")
    assert ingest(tmp_path, store, masks=masks, magnifications=[20]).failed == {}
    assert [keys(store, name) for name in names] == [MARKED] * 6 and keys(store, "without") == found
    assert len(ingest(tmp_path, store, masks=masks, magnifications=[20]).unchanged) == 7
    assert ingest(tmp_path / "holed.svs", store, magnifications=[10]).patches == 4
    assert ingest(tmp_path / "holed.svs", store, mpp=0.25, force_mpp=True).done == ["holed"]
    assert keys(store, "holed") == {(u, v) for u in range(2) for v in range(2)}
    assert sorted(ingest(tmp_path, store, masks="none", regions=masks, magnifications=[20]).done) == sorted(
        names
    )
    assert keys(store, "camelyon") == MARKED & found != MARKED


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("m.json", "{", "cannot be used"),
        ("m.json", '{"type": "Point", "coordinates": [1, 2]}', "no polygon"),
        ("m.json", json.dumps(feature("", (0, 0, 1e9, 1e9))), "far outside"),
        ("m.json", json.dumps(feature("", (5000, 5000, 6000, 6000))), "marks nothing"),
        ("m.png", None, "not the shape"),
    ],
)
def test_a_wrong_mask_is_named(slides, tmp_path, name, text, words):
    (tmp_path / name).write_text(text) if text else PIL.Image.new("L", (50, 90), 1).save(tmp_path / name)
    with Slide(slides / "a.svs") as slide, pytest.raises(SlideError, match=words):
        draw_user_mask(tmp_path / name, slide, np.full(2, 1 / 16), (96, 128))


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(OUTLINES)),
    st.integers(0, 500),
    st.integers(0, 20),
    st.text('[]{}",:.-e019<>/= n', max_size=4),
)
def test_any_outline_file_gives_a_mask_or_a_slide_error(slides, tmp_path_factory, name, at, cut, text):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(OUTLINES[name][:at] + text + OUTLINES[name][at + cut :])
    with Slide(slides / "a.svs") as slide:
        try:
            assert draw_user_mask(path, slide, np.full(2, 1 / 16), (96, 128)).any()
        except SlideError as error:
            assert name in str(error)  # noqa: PT017


def test_a_table_gives_ids_patients_scales_and_masks(ingest, slides, tmp_path):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        shutil.copy(slides / "a.svs", tmp_path / folder / "x.svs")
    (tmp_path / "m.xml").write_text(OUTLINES["camelyon.xml"])
    table = tmp_path / "slides.csv"
    table.write_text(
        "Cohort 1\n\nFile;Slide ID;Patient;MPP;Mask\none/x.svs;007;P1;;m.xml\ntwo\\x.svs;7;p1;0,25;NA\n"
    )
    assert sorted(ingest([], tmp_path / "store", slide_table=table, magnifications=[20]).done) == ["007", "7"]
    store = open_store(tmp_path / "store")
    assert store.patients == {"007": "P1", "7": "P1"} and keys(tmp_path / "store", "007") == MARKED
    assert [(each.mpp, each.header_mpp, each.mpp_source) for each in store.records.values()] == [
        (0.5, 0.5, "header"),
        (0.25, 0.5, "user"),
    ]
    table.write_text(table.read_text().replace("p1", "P2"))
    assert ingest(tmp_path, tmp_path / "store", slide_table=table, magnifications=[20]).patches == 0
    assert open_store(tmp_path / "store").patients == {"007": "P1", "7": "P2"}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("slide", "mpp"), ("a", 40)], "row 2, column 'mpp'"),
        ([("slide", "mpp"), ("a", 0.25), ("a", 0.5)], "rows 2 and 3 disagree"),
        ([("slide", "mask"), ("a", "absent.png")], "does not exist"),
        ([("file", "slide"), ("a.svs", "../b")], "slash"),
        ([("name", "scale"), ("a", 1)], "no header row"),
    ],
)
def test_a_wrong_table_is_refused_before_any_work(slides, tmp_path, rows, words):
    with pytest.raises(FeatureStoreError, match=words):
        plan_ingest(slides, tmp_path, slide_table=write_rows(tmp_path / "t.csv", *rows))


def test_a_pasted_no_break_space_still_names_the_file(tmp_path):
    table = SlideTable(write_rows(tmp_path / "t.csv", ("file", "mpp"), ("case\u00a03.svs", 0.25)))
    assert [row.mpp for row in table.rows_for({(tmp_path / "Case 3.svs",): ["Case 3"]}).values()] == [0.25]
