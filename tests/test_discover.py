import pytest

from featurestore import FeatureStoreError
from featurestore.ingest.discover import discover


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
