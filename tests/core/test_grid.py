import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import UsageError, child_keys, slide_id
from featurestore.core.grid import SlideGrid, as_keys, base_magnification, pixel_scale, z_order
from featurestore.tissue.masks import TissueMask

indices = st.integers(0, 2**30 - 1)


@given(indices, indices)
def test_z_order_interleaves_bits_and_keeps_siblings_together(u, v):
    expected = int("".join(b + a for a, b in zip(f"{u:031b}", f"{v:031b}", strict=True)), 2)
    key = np.array([[u, v]])
    assert z_order(key).tolist() == [expected]
    assert z_order(child_keys(key)).tolist() == [4 * expected + i for i in range(4)]


def test_keys_off_the_grid_never_alias_real_ones():
    assert z_order(np.array([[-1, 0], [0, -1], [2**32, 0]])).tolist() == [-1, -1, -1]


@pytest.mark.parametrize("uv", [(3, 4), [(1.5, 2)], [(1, 2, 3)], [("a", "b")]])
def test_malformed_keys_are_refused(uv):
    with pytest.raises(UsageError, match="pairs of whole numbers"):
        as_keys(uv)


@pytest.mark.parametrize(
    ("mpp", "scale"),
    [(0.2325, 2), (0.25, 2), (0.263, 2), (0.275, 2), (0.499, 1), (0.55, 1), (0.4, 1.25), (1, 0.5)],
)
def test_scans_near_a_power_of_two_keep_their_pixels(mpp, scale):
    assert pixel_scale(mpp, 20, tolerance=0.1) == scale


def test_levels_must_be_powers_of_two_apart():
    assert base_magnification([0.625, 40]) == 20
    assert base_magnification([7.5]) == 15
    for wrong in ([10, 15], [0], [float("nan")], []):
        with pytest.raises(UsageError):
            base_magnification(wrong)


def test_corners_are_level_0_pixels():
    grid = SlideGrid(9000, 9000, 256, 20, 512)
    assert grid.corners_px(np.array([20, 5.0]), np.array([[3, 1], [1, 2]])).tolist() == [
        [1536, 512],
        [2048, 4096],
    ]


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40))
def test_levels_nest_around_the_tissue(seed, rows, columns):
    rng = np.random.default_rng(seed)
    pixels = rng.random((rows * 16, columns * 16)) < np.kron(
        rng.random((rows, columns)) ** 8, np.ones((16, 16))
    )
    mask = TissueMask(pixels * np.uint8(255), 20)
    shares = pixels.reshape(rows, 16, columns, 16).mean((1, 3))
    keys = {level: set(map(tuple, mask.keys(level).tolist())) for level in (0.625, 1.25, 2.5, 5, 10, 20, 40)}
    assert keys[20] == {(u, v) for v, u in np.argwhere(shares >= 0.1).tolist()}
    assert len(keys[40]) == 4 * len(keys[20])
    for level in (1.25, 2.5, 5, 10, 20, 40):
        assert {(u // 2, v // 2) for u, v in keys[level]} == keys[level / 2]
        assert mask.fractions(level).sum() * (20 / level) ** 2 == pytest.approx(shares.sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.1.svs", "a.1"), ("Y.SVS", "Y"), ("x.ome.tif", "x"), ("x.svs.tif", "x.svs"), ("a.1", "a.1")],
)
def test_one_known_extension_is_removed(name, expected):
    assert slide_id(name) == expected
