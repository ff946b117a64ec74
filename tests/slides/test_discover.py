import pytest

from featurestore import FeatureStoreError
from featurestore.slides.discover import discover


def touch(folder, *names):
    for size, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x" * size)


def test_a_gdc_download_is_searched_in_any_case_largest_first(tmp_path):
    touch(
        tmp_path,
        "u/a.1.svs",
        "u/logs/a.1.svs.parcel",
        "a.2.svs",
        "Y.SVS",
        "._a.2.svs",
        "z.vsi",
        "p.svs.partial",
    )
    (tmp_path / "broken.svs").symlink_to("nowhere")
    (tmp_path / "u/loop").symlink_to(tmp_path)
    found = discover([tmp_path, tmp_path / "Y.SVS"])
    assert [file.slide for file in found.files] == ["Y", "a.2", "a.1"]
    assert sorted(path.name for paths in found.skipped.values() for path in paths) == [
        "broken.svs", "p.svs.partial", "z.vsi",
    ]  # fmt: skip


@pytest.mark.parametrize("other", ["b/x.svs", "x.tiff"])
def test_two_files_with_one_id_are_refused(tmp_path, other):
    touch(tmp_path, "a/x.svs", other)
    with pytest.raises(FeatureStoreError, match="share one") as refusal:
        discover([tmp_path])
    assert other in str(refusal.value) and "a/x.svs" in str(refusal.value)


def test_no_slides_says_what_was_passed_over(tmp_path):
    touch(tmp_path, "p.svs.partial")
    with pytest.raises(FeatureStoreError, match="unfinished download"):
        discover([tmp_path])


def test_pictures_count_only_with_a_scale_and_not_as_thumbnails_masks_or_plots(tmp_path):
    plots = [
        "report/index.html",
        "report/pictures/0.jpg",
        "run/run.json",
        "run/roc.png",
        "run/heatmaps/x.png",
    ]
    touch(tmp_path, *plots, "a_thumb.jpg", "b_mask.tif", "flat.png", "run/a.svs", "b.tif")
    masks = [tmp_path / "b_mask.tif", tmp_path / "b.tif"]
    found = discover([tmp_path], has_scale=True, masks=masks)
    assert [file.slide for file in found.files] == ["b", "a", "flat"]
    found = discover([tmp_path], masks=masks)
    assert len(found.files) == 2
    assert found.skipped["picture without a scale; give --mpp"] == [tmp_path / "flat.png"]
