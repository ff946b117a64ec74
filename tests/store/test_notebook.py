from pathlib import Path

import numpy as np
import openslide
import PIL.Image
import pytest

import featurestore
from featurestore import NotFoundError, open_store
from helpers import bags_store, succeeded


def test_a_store_is_a_collection_of_slides_and_a_bag_of_patches(tmp_path):
    store = bags_store(tmp_path, ["b", "a"])
    assert (len(store), list(store), "a" in store, "c" in store, 3 in store) == (
        2,
        ["a", "b"],
        True,
        False,
        False,
    )
    bag = store.read("a")
    np.testing.assert_array_equal(bag.features, store.read("a", 20).features)
    np.testing.assert_array_equal(bag[-1].features, bag.features[-1:])
    np.testing.assert_array_equal(bag[bag.uv[:, 0] > 5].xy, bag.xy[bag.uv[:, 0] > 5])
    assert [patch.uv[0].tolist() for patch in bag] == bag.uv.tolist()
    assert all(len(repr(each)) < 200 for each in (store, bag, store.record("a")))


def test_the_images_of_keys_are_the_slides_pixels_in_the_order_asked(ingested, slides):
    store = open_store(ingested)
    asked = [(slide, store.read(slide, 20)[n]) for slide, n in [("b", 7), ("a", 9), ("b", 2)]]
    images = store.images([(slide, 20, *patch.uv[0]) for slide, patch in asked])
    for (slide, patch), image in zip(asked, images, strict=True):
        region = openslide.OpenSlide(slides / f"{slide}.svs").read_region(
            patch.xy[0].tolist(), 0, image.shape[:2]
        )
        assert np.abs(np.asarray(region.convert("RGB"), int) - image).mean() < 2
    with pytest.raises(NotFoundError):
        store.images([("a", 20, 900, 900)])


def test_query_saves_an_image_for_each_patch(ingested, fs, here):
    store = open_store(ingested)
    succeeded(fs("query", "a", "--store", ingested, "--magnification", 5, "--images", "patches"))
    expected = store.images([("a", 5, u, v) for u, v in store.keys("a", 5)])
    saved = [np.asarray(PIL.Image.open(path)) for path in Path("patches").iterdir()]
    assert sorted(image.tobytes() for image in saved) == sorted(image.tobytes() for image in expected)


def test_the_command_and_the_package_give_one_version(fs):
    assert featurestore.__version__ in succeeded(fs("--version")).stdout
