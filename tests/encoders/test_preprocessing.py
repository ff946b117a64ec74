"""What each preset does to a patch, against values written out here and plain torchvision and timm."""

import numpy as np
import openslide
import PIL.Image
import pytest
import timm
import torch
from torchvision import transforms

from featurestore import PRESETS, draw_tissue
from featurestore.encoders.network import PatchNetwork, load_network
from featurestore.encoders.resolve import resolve_encoder

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)

# Resize, interpolation, central crop, and mean and std, as the field's tools load each encoder. Never derive
# these from the presets. Tools disagree on H-optimus and UNI, where this is TRIDENT's interpolation, and on
# Lunit, where these are Lunit's own statistics. The interpolation of Lunit, Phikon-v2 and HIPT is our choice.
PREPARATION = {
    "resnet50": (224, "bilinear", 224, IMAGENET),
    "uni": (224, "bilinear", 224, IMAGENET),
    "uni2-h": (224, "bilinear", 224, IMAGENET),
    "virchow": (224, "bicubic", 224, IMAGENET),
    "virchow2": (224, "bicubic", 224, IMAGENET),
    "h-optimus-0": (224, "bilinear", 224, BIOPTIMUS),
    "h-optimus-1": (224, "bilinear", 224, BIOPTIMUS),
    "h0-mini": (224, "bicubic", 224, BIOPTIMUS),
    "prov-gigapath": (256, "bicubic", 224, IMAGENET),
    "phikon": (224, "bilinear", 224, IMAGENET),
    "phikon-v2": (224, "bilinear", 224, IMAGENET),
    "midnight": (224, "bilinear", 224, HALF),
    "kaiko-vits16": (224, "bilinear", 224, HALF),
    "kaiko-vits8": (224, "bilinear", 224, HALF),
    "kaiko-vitb16": (224, "bilinear", 224, HALF),
    "kaiko-vitb8": (224, "bilinear", 224, HALF),
    "kaiko-vitl14": (224, "bilinear", 224, HALF),
    "lunit-vits16": (224, "bilinear", 224, LUNIT),
    "lunit-vits8": (224, "bilinear", 224, LUNIT),
    "hipt-vits16": (256, "bilinear", 256, HALF),
}


def plainly_prepared(name, image):
    resize_px, interpolation, crop_px, statistics = PREPARATION[name]
    steps = [
        transforms.Resize(resize_px, transforms.InterpolationMode(interpolation)),
        transforms.CenterCrop(crop_px),
        transforms.ToTensor(),
        transforms.Normalize(*statistics),
    ]
    return transforms.Compose(steps)(image)[None]


def as_batch(image):
    return torch.from_numpy(np.array(image))[None]


@pytest.fixture(scope="module")
def real_tissue(data):
    with openslide.OpenSlide(data / "slides/CMU-1-Small-Region.svs") as slide:
        image = slide.read_region((900, 1500), 0, (512, 512)).convert("RGB")
    assert np.std(image) > 30  # Glass would look the same under any resizing.
    return image


@pytest.fixture(scope="module")
def drawn_tissue():
    return PIL.Image.fromarray(draw_tissue(1024, 1024, seed=0, foci=1)[256:768, 256:768])


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_its_published_preparation(name):
    spec = PRESETS[name]
    assert (spec.resize_px, spec.interpolation, spec.crop_px, (spec.mean, spec.std)) == PREPARATION[name]


@pytest.mark.parametrize("tissue", ["real_tissue", "drawn_tissue"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_gives_its_model_the_pixels_that_torchvision_would(name, tissue, request):
    for size_px in (224, 256, 512):
        image = request.getfixturevalue(tissue).crop((0, 0, size_px, size_px))
        network = PatchNetwork(torch.nn.Identity(), PRESETS[name], size_px)
        network.pool = lambda model, images: images
        ours, expected = network(as_batch(image)), plainly_prepared(name, image)
        assert ours.shape == expected.shape
        levels = 255 * (ours - expected).abs() * torch.tensor(PREPARATION[name][3][1]).view(3, 1, 1)
        # Pillow rounds to whole levels, and clips, after each of its two passes.
        assert levels.mean() < 0.4 and levels.quantile(0.999) < 3


def test_resnet50_gives_the_features_of_timms_truncated_network(real_tissue):
    image = real_tissue.crop((0, 0, 256, 256))
    plain = timm.create_model(
        "resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=(3,)
    ).eval()
    with torch.no_grad():
        expected = plain(plainly_prepared("resnet50", image))[0].mean((2, 3))
        ours = load_network(resolve_encoder("resnet50"), 256)(as_batch(image))
    assert (ours - expected).norm() / expected.norm() < 0.01
