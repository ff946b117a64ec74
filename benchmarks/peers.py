"""The same ingest by others: `peers.py plain|lazyslide SLIDE...` prints the number of patches embedded."""

import sys

import numpy as np
import timm
import torch
from torchvision.transforms import v2

TRANSFORM = v2.Compose(
    [
        v2.ToImage(),
        v2.Resize(224),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


class TruncatedResNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = timm.create_model(
            "resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=(3,)
        )

    def forward(self, images):
        return self.stages(images)[0].mean((2, 3))


def plain(path, model):
    """OpenSlide per patch, and eager batches of 64."""
    import openslide
    from skimage.filters import threshold_otsu

    slide = openslide.OpenSlide(path)
    side = 256 * round(0.5 / float(slide.properties["openslide.mpp-x"]))
    columns, rows = (size // side for size in slide.dimensions)
    overview = slide.get_thumbnail((2048, 2048)).resize((columns * 8, rows * 8))
    saturation = np.asarray(overview.convert("HSV"))[..., 1]
    tissue = (saturation > min(20, threshold_otsu(saturation))).reshape(rows, 8, columns, 8).mean((1, 3))
    corners = (np.argwhere(tissue >= 0.1)[:, ::-1] * side).tolist()
    features = []
    for start in range(0, len(corners), 64):
        patches = [
            slide.read_region(xy, 0, (side, side)).convert("RGB") for xy in corners[start : start + 64]
        ]
        with torch.inference_mode():
            features.append(model(torch.stack([TRANSFORM(patch) for patch in patches])))
    torch.save(torch.cat(features), f"{path}.pt")
    return len(corners)


def lazyslide(path, model):
    import lazyslide as zs

    wsi = zs.open_wsi(path, reader="openslide")
    zs.pp.find_tissues(wsi)
    zs.pp.tile_tissues(wsi, 256, mpp=0.495, background_fraction=0.9)
    zs.tl.feature_extraction(wsi, model, model_name="resnet50", transform=TRANSFORM, device="cpu", pbar=False)
    return wsi["resnet50_tiles"].shape[0]


if __name__ == "__main__":
    embed, network = {"plain": plain, "lazyslide": lazyslide}[sys.argv[1]], TruncatedResNet().eval()
    print(sum(embed(path, network) for path in sys.argv[2:]))
