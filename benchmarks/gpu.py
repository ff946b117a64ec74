"""The device paths, with random weights and a drawn slide. It needs no Ray, Lance, network or data.

`python gpu.py` on a CUDA machine. `--device cpu --quick` only shows that the script runs.
"""

import argparse
import os
import tempfile
import time
from copy import deepcopy
from itertools import cycle, islice, product
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import tifffile
import torch
import torchvision
from torch.utils.data import DataLoader, Dataset

from featurestore import PRESETS, Lookup, Recipe, draw_tissue
from featurestore.core.grid import z_order, z_sorted
from featurestore.embed.embedder import Embedder, Encoding, make_recipe
from featurestore.encoders.engines import TorchEngine, torch_engine
from featurestore.encoders.network import PatchNetwork
from featurestore.encoders.resolve import ResolvedEncoder
from featurestore.encoders.weights import build_model
from featurestore.slides.pixels import resize
from featurestore.system.threads import Threads
from featurestore_trainers import MODELS, Pyramid
from featurestore_trainers.tasks import Survival
from peers import TRANSFORM
from timing import median_seconds, report

CORES = len(os.sched_getaffinity(0))
MIN_COSINE = 0.999
PICTURE = draw_tissue(4096, 3072, seed=0, foci=6)[816:2256, 1328:2768]
TILES = [
    np.ascontiguousarray(PICTURE[y : y + 240, x : x + 240]) for y, x in product(range(0, 1440, 240), repeat=2)
]


def write_scan(path, tiles_a_side):
    """A 40× JPEG pyramid that is tissue all over."""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor in (1, 4, 16):
            shrunk = (
                np.tile(resize(tile, 240 // factor, 240 // factor), (factor, factor, 1)) for tile in TILES
            )
            encoded = [
                imagecodecs.jpeg8_encode(tile, 70, colorspace="rgb", outcolorspace="rgb") for tile in shrunk
            ]
            tiff.write(
                islice(cycle(encoded), (-(-tiles_a_side // factor)) ** 2),
                shape=(240 * tiles_a_side // factor,) * 2 + (3,),
                dtype=np.uint8,
                tile=(240, 240),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"outcolorspace": "rgb"},
                description="Aperio Image Library (drawn)|MPP = 0.25",
                metadata=None,
            )
    return path


class OpenSlidePatches(Dataset):
    def __init__(self, path):
        self.path, self.slide = path, None
        self.corners = list(product(range(0, openslide.OpenSlide(path).dimensions[0], 512), repeat=2))

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, number):
        self.slide = self.slide or openslide.OpenSlide(self.path)
        return TRANSFORM(self.slide.read_region(self.corners[number], 0, (512, 512)).convert("RGB"))


def data_loader_rate(network, path, device):
    patches, began = OpenSlidePatches(path), time.perf_counter()
    with torch.inference_mode(), torch.autocast(device, torch.float16, enabled=device == "cuda"):
        for images in DataLoader(patches, 128, num_workers=CORES, pin_memory=device == "cuda"):
            network.pool(network.model, images.to(device, non_blocking=True)).cpu()
    return len(patches) / (time.perf_counter() - began)


def engine_rate(engine, batch_count):
    batches = [[resize(tile, 256, 256) for tile in islice(cycle(TILES), engine.batch_size)]] * batch_count
    lanes = Threads(engine.lanes, "encode")
    return batch_count * engine.batch_size / median_seconds(lambda: list(lanes.map_ahead(engine, batches)), 3)


def encoder_row(name, path, device, batch_count):
    spec = PRESETS[name]
    network = PatchNetwork(build_model(spec), spec, 256)
    for key, scale in network.named_parameters():
        # timm starts each block's last scale near zero, which would hide the block from the check.
        if key.endswith(("gamma", "bn3.weight")):
            torch.nn.init.constant_(scale, 0.2)
    probe = [resize(tile, 256, 256) for tile in TILES[:4]]
    expected = TorchEngine(deepcopy(network), "cpu", lanes=1, half=False)(probe)
    engine = torch_engine(network, device, CORES)
    cosine = float(torch.cosine_similarity(torch.tensor(engine(probe)), torch.tensor(expected)).min())
    if not cosine >= MIN_COSINE:
        raise SystemExit(f"{name} on {device} has a cosine of {cosine:.5f} with the CPU's features.")
    alone, recipe = engine_rate(engine, batch_count), make_recipe(ResolvedEncoder(name, spec, None, ""), [20])
    embedder, began = Embedder({name: Encoding(engine, recipe)}, CORES), time.perf_counter()
    whole = sum(len(batches[name]) for batches in embedder.embed_slide(path, [20])) / (
        time.perf_counter() - began
    )
    usual, compiled = data_loader_rate(network, path, device), []
    for mode in ("default", "reduce-overhead") if device == "cuda" else ():
        # CUDA graphs belong to one thread, so these run in one lane.
        trial = TorchEngine(torch.compile(network, mode=mode), device, lanes=1, half=True)
        compiled.append(tried(lambda trial=trial: engine_rate(trial, batch_count)))
    return [
        name,
        f"{cosine:.5f}",
        alone,
        whole,
        whole / alone,
        usual,
        whole / usual,
        *(compiled or [None, None]),
    ]


def tried(measure):
    try:
        return measure()
    except Exception as error:  # A machine may lack a compiler, or nvJPEG.
        return f"failed: {type(error).__name__}"


def nvjpeg_rate():
    """In patches, each of which takes 512 × 512 stored pixels."""
    tiles = [
        torch.frombuffer(bytearray(imagecodecs.jpeg8_encode(tile, 70)), dtype=torch.uint8) for tile in TILES
    ] * 30
    seconds = median_seconds(
        lambda: (torchvision.io.decode_jpeg(tiles, device="cuda"), torch.cuda.synchronize())
    )
    return len(tiles) * (240 / 512) ** 2 / seconds


class DenseSlides:
    """A PatchSource in memory, whose slides are full squares of `side` patches at 20×."""

    recipe = Recipe(width=1024)

    def __init__(self, side):
        self._keys = {20 / 2**n: z_sorted(np.argwhere(np.ones((side >> n,) * 2))) for n in range(6)}
        self._features = (
            np.random.default_rng(0).standard_normal((side**2, 1024), np.float32).astype(np.float16)
        )

    def magnifications(self, slide):
        return sorted(self._keys)

    def keys(self, slide, magnification):
        return self._keys[magnification]

    def lookup(self, requests, magnification, missing="error", view=0):
        uv = np.concatenate([keys for _, keys in requests])
        request = np.repeat(np.arange(len(requests)), [len(keys) for _, keys in requests])
        return Lookup(
            self._features[z_order(uv)], uv, uv, *np.ones((3, len(uv))), request, np.arange(len(uv))
        )


def step_row(name, slides, source, device):
    model = MODELS[name](1024, Survival(bin_edges=(1.0, 2.0, 3.0), censored_weight=0.6)).to(device)
    optimizer = model.survival_schedule.make_optimizer(model.parameters())
    targets = torch.ones(slides, 2, dtype=torch.int64, device=device)

    def step():
        batch = Pyramid.join([Pyramid.load(source, f"s{n}", model.magnifications[0]) for n in range(slides)])
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model.loss(model(batch.to(device)), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return [name, slides, 1e3 * median_seconds(step)]


def run(device, quick):
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device.")
    torch.manual_seed(0)
    machine = f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {CORES} cores"
    with tempfile.TemporaryDirectory() as folder:
        path = write_scan(Path(folder, "scan.svs"), 4 if quick else 384)
        rows = [
            encoder_row(name, path, device, 1 if quick else 30)
            for name in ["resnet50", "uni"][: 1 if quick else 2]
        ]
    headers = [
        "",
        "cosine",
        "encoder alone",
        "slide to features",
        "share",
        "DataLoader",
        "speed-up",
        "compiled",
        "with CUDA graphs",
    ]
    report(f"Patches a second on {machine}. uni is ViT-L/16", headers, rows)
    if device == "cuda":
        report("Decoding alone, with nvJPEG", ["patches a second"], [[tried(nvjpeg_rate)]])
    source = DenseSlides(32 if quick else 128)
    rows = [step_row("paths", 2 if quick else 32, source, device), step_row("ht-mil", 1, source, device)]
    report(f"A training step on {machine}", ["", "slides", "ms"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true")
    run(**vars(parser.parse_args()))
