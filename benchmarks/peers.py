"""The same ingest by others: `peers.py PEER ENCODER M,M... SLIDE...` prints the patches embedded."""

import io
import sys
from itertools import product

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


def network(encoder):
    built = (
        TruncatedResNet()
        if encoder == "resnet50"
        else timm.create_model(encoder, pretrained=True, num_classes=0)
    )
    return built.eval()


def plain(paths, encoder, mpps):
    """OpenSlide per patch from the best level, and eager batches of 64."""
    import openslide

    model, count = network(encoder), 0
    for path, mpp in product(paths, mpps):
        slide = openslide.OpenSlide(path)
        side, corners = tissue_corners(slide, mpp)
        level = slide.get_best_level_for_downsample(1.01 * side / 256)
        size = (round(side / slide.level_downsamples[level]),) * 2
        features = [torch.empty(0)]
        for start in range(0, len(corners), 64):
            patches = [
                slide.read_region(xy, level, size).convert("RGB") for xy in corners[start : start + 64]
            ]
            with torch.inference_mode():
                features.append(model(torch.stack([TRANSFORM(patch) for patch in patches])))
        torch.save(torch.cat(features), io.BytesIO())
        count += len(corners)
    return count


def tissue_corners(slide, mpp):
    """Otsu's threshold on the saturation of a thumbnail."""
    from skimage.filters import threshold_otsu

    side = round(256 * mpp / float(slide.properties["openslide.mpp-x"]))
    columns, rows = (max(1, size // side) for size in slide.dimensions)
    overview = slide.get_thumbnail((2048, 2048)).resize((columns * 8, rows * 8))
    saturation = np.asarray(overview.convert("HSV"))[..., 1]
    tissue = (saturation > min(20, threshold_otsu(saturation))).reshape(rows, 8, columns, 8).mean((1, 3))
    return side, (np.argwhere(tissue >= 0.1)[:, ::-1] * side).tolist()


def lazyslide(paths, encoder, mpps):
    import lazyslide as zs

    model, count = network(encoder), 0
    for path in paths:
        wsi = zs.open_wsi(path, reader="openslide")
        zs.pp.find_tissues(wsi)
        for mpp in mpps:
            zs.pp.tile_tissues(wsi, 256, mpp=mpp, background_fraction=0.9)
            zs.tl.feature_extraction(
                wsi, model, model_name="own", transform=TRANSFORM, device="cpu", pbar=False
            )
            count += wsi["own_tiles"].shape[0]
    return count


def slide2vec(paths, encoder, mpps):
    import slide2vec as s2v
    from hs2p import PreviewConfig, TilingConfig
    from slide2vec.encoders.base import TimmTileEncoder
    from slide2vec.encoders.registry import register_encoder

    model = network(encoder)
    width = model(torch.zeros(1, 3, 224, 224)).shape[1]

    @register_encoder(
        "own", encode_dim=width, input_size=224, supports_variable_input_size=True, patch_size=16,
        supported_spacing_um=mpps, default_spacing_um=mpps[0], precision="fp32",
    )  # fmt: skip
    class Own(TimmTileEncoder):
        encode_dim, patch_size = width, (16, 16)

        def __init__(self, *, output_variant=None):
            self._attach_model(model, output_variant=output_variant)

        def get_transform(self):
            # It insists on resizing after its own transform.
            return v2.Compose([step for step in TRANSFORM.transforms if not isinstance(step, v2.Resize)])

        def encode_tiles(self, batch):
            return model(v2.functional.resize(batch, 224))

        get_normalization_transform = get_transform

    peer, count = s2v.Model.from_preset("own", device="cpu", allow_non_recommended_settings=True), 0
    for mpp in mpps:
        preprocessing = s2v.PreprocessingConfig(
            tiling=TilingConfig(
                requested_spacing_um=mpp,
                requested_tile_size_px=256,
                tolerance=0.05,
                overlap=0.0,
                backend="openslide",
            ),
            preview=PreviewConfig(save_mask_preview=False, save_tiling_preview=False),
        )
        embedded = peer.embed_slides(paths, preprocessing=preprocessing)
        count += sum(len(each.tile_embeddings) for slide in embedded.values() for each in slide.values())
    return count


if __name__ == "__main__":
    embed = {"plain": plain, "lazyslide": lazyslide, "slide2vec": slide2vec}[sys.argv[1]]
    print(embed(sys.argv[4:], sys.argv[2], [9.9 / float(level) for level in sys.argv[3].split(",")]))
