import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import timm
import torch
from safetensors.torch import load_file

from featurestore import (
    PRESETS,
    FeatureStoreError,
    draw_tissue,
    open_slide_files,
    open_store,
    remove_slides,
    verify,
)
from featurestore.core.errors import SlideError
from featurestore.embed.embedder import Embedder, Encoding, make_recipe
from featurestore.encoders import network
from featurestore.encoders.caching import cached_folder
from featurestore.encoders.engines import EnginePlan, TorchEngine, plan_engine
from featurestore.encoders.network import PatchNetwork, load_network
from featurestore.encoders.resolve import resolve_encoder
from featurestore.encoders.weights import build_model
from featurestore.ingest import CustomEncoder, plan_ingest
from featurestore.ingest.updating import SlideUpdater
from featurestore.slides.tiles import TiledLevel
from featurestore.store.writing import create_set
from helpers import Payload, cosines


@pytest.fixture(scope="module")
def patches():
    return list(draw_tissue(256, 256 * 5, seed=0, foci=1).reshape(5, 256, 256, 3))


# Millions of weights, as published, and the tokens that precede the patches'.
PUBLISHED = {
    "resnet50": (23.5, None), "uni": (303, 1), "uni2-h": (681, 9), "virchow": (632, 1), "virchow2": (632, 5),
    "h-optimus-0": (1135, 5), "h-optimus-1": (1135, 5), "h0-mini": (86, 5), "prov-gigapath": (1135, 1),
    "phikon": (86, None), "phikon-v2": (303, None), "midnight": (1136, None), "kaiko-vits16": (21.7, 1),
    "kaiko-vits8": (21.7, 1), "kaiko-vitb16": (86, 1), "kaiko-vitb8": (86, 1), "kaiko-vitl14": (304, 5),
    "lunit-vits16": (21.7, 1), "lunit-vits8": (21.7, 1), "hipt-vits16": (21.7, 1),
}  # fmt: skip


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_its_published_size_and_its_width(name):
    spec, (millions, prefix_tokens) = PRESETS[name], PUBLISHED[name]
    with torch.device("meta"):
        built = PatchNetwork(build_model(spec), spec, 256)
        assert built.pool(built.model, torch.zeros(2, 3, spec.crop_px, spec.crop_px)).shape == (
            2,
            spec.width,
        )
    assert sum(each.numel() for each in built.parameters()) / 1e6 == pytest.approx(millions, rel=0.005)
    assert getattr(built.model, "num_prefix_tokens", None) == prefix_tokens


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "resnet50"])
def test_every_vit_preset_pools_as_plain_slicing_does(name, patches):
    class Tokens(torch.nn.Module):
        num_prefix_tokens = 5

        def forward_features(self, images):
            return torch.arange(9.0).view(1, 9, 1)

    pooled = PatchNetwork(Tokens(), PRESETS[name], 256)(torch.from_numpy(patches[2])[None])
    assert pooled.tolist() == [[0, 6.5] if name in ("virchow", "virchow2", "midnight") else [0]]


def test_a_transformers_model_gives_transformers_features(patches, tmp_path):
    import transformers

    plan = plan_engine(resolve_encoder("hf-hub:facebook/dinov2-small"), 256, "cpu", tmp_path)
    prepare = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    images = prepare(patches, size={"shortest_edge": 224}, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**images).pooler_output
    assert cosines(plan.start(1)(patches), expected).min() > 0.998


def test_a_transformers_preset_loads_a_local_checkpoint_strictly(patches, tmp_path):
    import transformers

    config = transformers.ViTConfig(num_hidden_layers=1, intermediate_size=64)
    (model := transformers.ViTModel(config).eval()).save_pretrained(tmp_path)
    loaded = load_network(resolve_encoder("phikon", tmp_path / "model.safetensors"), 256)
    images = torch.rand(1, 3, 224, 224)
    assert torch.allclose(loaded.pool(loaded.model, images), model(images)[0][:, 0], atol=1e-5)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FeatureStoreError, match="does not fit phikon"):
        load_network(resolve_encoder("phikon", tmp_path / "model.safetensors"), 256)


def test_hipt_loads_the_teacher_of_a_dino_checkpoint(patches, tmp_path):
    dino = timm.create_model("vit_small_patch16_224.dino", pretrained=True, dynamic_img_size=True).eval()
    teacher = {f"backbone.{k}": v for k, v in dino.state_dict().items()} | {
        "head.mlp.0.weight": torch.ones(1)
    }
    extras = {"student": {}, "args": argparse.Namespace(lr=1), "optimizer": {"lr": np.float64(1)}}
    torch.save({"teacher": teacher, **extras}, tmp_path / "vit256.pth")
    with torch.no_grad():
        ours = load_network(resolve_encoder("hipt-vits16", tmp_path / "vit256.pth"), 256)(
            torch.tensor(patches[0])[None]
        )
        assert cosines(ours, dino(torch.tensor(patches[0]).permute(2, 0, 1)[None] / 127.5 - 1)).min() > 0.999
    with pytest.raises(FeatureStoreError, match="`weights`"):
        resolve_encoder("hipt-vits16")


def test_positions_resampled_once_equal_timms_at_every_call(tmp_path, monkeypatch):
    small = {"depth": 1, "embed_dim": 32, "num_heads": 2}
    spec = PRESETS["kaiko-vitl14"]
    monkeypatch.setitem(PRESETS, "kaiko-vitl14", replace(spec, arguments=spec.arguments | small))
    dynamic = timm.create_model(spec.architecture, dynamic_img_size=True, **small).eval()
    torch.save(dynamic.state_dict(), tmp_path / "w.bin")
    loaded, images = (
        load_network(resolve_encoder("kaiko-vitl14", tmp_path / "w.bin"), 256),
        torch.rand(1, 3, 224, 224),
    )
    assert torch.allclose(loaded.model.forward_features(images), dynamic.forward_features(images), atol=1e-5)


def test_fs_encoders_lists_every_preset(fs):
    listed = {row["encoder"]: row for row in json.loads(fs("encoders", "--json").stdout)}
    assert list(listed) == list(PRESETS) and all(row["licence"] and row["scale"] for row in listed.values())
    assert (listed["virchow2"]["width"], listed["virchow2"]["gated"]) == (2560, True)


OWN_ENCODER = """
import torch

def mean_colour():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""


def test_own_modules_fill_sets_beside_a_named_encoder_from_one_read(
    ingest, ingested, slides, tiny_encoder, tmp_path
):
    class Sorted(torch.nn.Module):
        def forward(self, images):  # ONNX cannot follow this, so the module itself goes to the worker.
            return torch.from_numpy(np.median(images.numpy(), axis=(2, 3)))

    (tmp_path / "mine.py").write_text(OWN_ENCODER)
    encoders = [
        tiny_encoder,
        f"{tmp_path}/mine.py:mean_colour",
        CustomEncoder(Sorted(), mean=(0,) * 3, std=(1,) * 3),
    ]
    store = shutil.copytree(ingested, tmp_path / "store")
    remove_slides(open_store(store), ["b"])
    results = ingest(slides, store, encoder=encoders)
    assert [(each.feature_set, len(each.done)) for each in results] == [
        ("tiny", 1),
        ("mean_colour", 3),
        ("sorted", 3),
    ]
    assert np.array_equal(
        open_store(store, "tiny").read("b", 5).features, open_store(ingested).read("b", 5).features
    )
    median = open_store(store, "sorted").read("a", 20, uv=[(3, 2)]).features[0]
    assert 255 * median == pytest.approx((232, 165, 200), abs=4)
    assert verify(store).damage == []
    assert all(not each.done for each in ingest(slides, store, encoder=encoders))


def test_a_name_in_a_recipe_never_runs_code(tiny_encoder, slides, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    recipe = replace(make_recipe(resolve_encoder(tiny_encoder), [20]), encoder=f"{tmp_path}/trap.py:f")
    with pytest.raises(FeatureStoreError, match="`encoder`"), open_slide_files([slides], recipe, [20]):
        pass
    assert not (tmp_path / "ran").exists()


def test_two_encoders_decode_no_more_tiles_than_one(slides, tiny_encoder, tmp_path, monkeypatch):
    decode, decoded = TiledLevel._decode, []
    monkeypatch.setattr(TiledLevel, "_decode", lambda *a, **k: decoded.append(1) or decode(*a, **k))

    def count(names):
        plan = plan_ingest(slides / "c.svs", tmp_path, encoder=[tiny_encoder] * len(names), name=names)
        stores = {name: create_set(tmp_path, name, each.recipe) for name, each in plan.sets.items()}
        engine = plan_engine(plan.sets[names[0]].encoder, 256, "cpu", tmp_path).start(1)
        embedder = Embedder({name: Encoding(engine, store.recipe) for name, store in stores.items()}, 1)
        decoded.clear()
        outcome = SlideUpdater(plan.jobs[0], stores, embedder, lambda *_: None).run()
        assert [patches > 40 for _, patches in outcome.updates] == [True] * len(names)
        return len(decoded)

    assert count(["one", "two"]) == count(["alone"]) > 40


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "hf-hub:timm/vit_small_patch16_224.dino"])
def test_timm_and_hub_names_give_timms_features(name, patches, tmp_path):
    plan = plan_engine(resolve_encoder(name), 256, "cpu", tmp_path)
    assert plan.onnx_path
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    resized = np.stack(
        [PIL.Image.fromarray(patch).resize((224, 224), PIL.Image.BICUBIC) for patch in patches]
    )
    normalised = (resized / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        expected = model(torch.tensor(normalised).float().permute(0, 3, 1, 2))
    assert cosines(plan.start(1)(patches), expected).min() > 0.998


def test_a_model_that_does_not_export_runs_in_torch(tiny_encoder, patches, tmp_path, monkeypatch):
    encoder = resolve_encoder(tiny_encoder)
    exported = plan_engine(encoder, 256, "cpu", tmp_path)
    monkeypatch.setattr(network, "export_onnx", lambda *_: 1 / 0)
    monkeypatch.setenv("FS_CACHE", str(tmp_path / "cache"))
    eager = plan_engine(encoder, 256, "cpu", tmp_path)
    assert exported.onnx_path and not eager.onnx_path
    np.testing.assert_allclose(eager.start(2)(patches), exported.start(2)(patches), atol=1e-4)


def test_weights_load_strictly_and_run_no_code(tiny_encoder, tmp_path):
    state = load_file(Path(tiny_encoder, "model.safetensors"))
    torch.save({"state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "good.pth")
    loaded = load_network(resolve_encoder("test_resnet", tmp_path / "good.pth"), 256)
    assert torch.equal(loaded.model.bn1.weight, state["bn1.weight"])

    torch.save({k: v for k, v in state.items() if k != "bn1.weight"}, tmp_path / "lacking.pth")
    torch.save({**state, "extra": torch.ones(1)}, tmp_path / "extra.pth")
    torch.save({"x": Payload(tmp_path / "ran")}, tmp_path / "program.pth")
    for name in ("pointer.bin", "pointer.safetensors"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in {
        "lacking.pth": "bn1.weight",
        "extra.pth": "Unexpected",
        "program.pth": "never loaded",
        "pointer.bin": "LFS",
        "pointer.safetensors": "LFS",
        "absent.pth": "does not exist",
    }.items():
        with pytest.raises(FeatureStoreError, match=message):
            load_network(resolve_encoder("test_resnet", tmp_path / name), 256)
    assert not (tmp_path / "ran").exists()


def test_a_wrong_name_lists_the_nearest():
    with pytest.raises(FeatureStoreError, match="Nearest: resnet50"):
        resolve_encoder("resnett50")


def test_offline_without_weights_says_what_to_do(tmp_path):
    program = "from featurestore.encoders.resolve import resolve_encoder; resolve_encoder('uni')"
    environment = {**os.environ, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "hf auth login" in ended.stderr and "`weights`" in ended.stderr


def test_half_precision_overflow_is_redone_in_full(patches):
    class Overflowing(torch.nn.Module):
        def forward(self, images):
            return (images.flatten(1)[:, :4].float() @ torch.full((4, 2), 1000.0)).float() / 1000

    features = TorchEngine(Overflowing(), "cpu", lanes=1, half=True)(patches)
    assert features[:, 0].tolist() == [int(patch.ravel()[:4].sum()) for patch in patches]


@pytest.mark.parametrize("value", [70000, np.nan])
def test_features_that_are_not_finite_when_stored_fail_the_slide(tiny_encoder, slides, value):
    recipe = make_recipe(resolve_encoder(tiny_encoder), [20])

    class Wild:
        lanes, batch_size = 2, 4

        def __call__(self, patches):
            return np.full((len(patches), recipe.width), value, np.float32)

    embedder = Embedder({"wild": Encoding(Wild(), recipe)}, cores=2)
    for _ in range(2):  # The first failure must not keep the encoder's turn.
        with pytest.raises(SlideError, match="not finite in float16"):
            list(embedder.embed_slide(slides / "a.svs", [20]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(patches):
    encoder = resolve_encoder("resnet50")
    on_gpu, on_cpu = (EnginePlan(encoder, 256, device).start(2)(patches) for device in ("cuda", "cpu"))
    assert cosines(on_gpu, on_cpu).min() > 0.999


def test_running_out_of_device_memory_means_smaller_batches(patches):
    class Cramped(torch.nn.Module):
        def forward(self, images):
            if len(images) > 1:
                raise torch.OutOfMemoryError
            return images.flatten(1)[:, :3]

    engine = TorchEngine(Cramped(), "cpu", lanes=1, half=False)
    assert engine(patches).tolist() == [patch[0, 0].tolist() for patch in patches]
    assert engine.batch_size == 1


def test_the_cache_drops_only_what_no_run_can_be_using(tmp_path, monkeypatch):
    monkeypatch.setenv("FS_CACHE", str(tmp_path))
    entries = [cached_folder("kind", str(number), lambda _: None, tmp_path) for number in range(8)]
    os.utime(entries[3], (0, 0))
    cached_folder("kind", "new", lambda _: None, tmp_path)
    assert [entry for entry in entries if not entry.exists()] == [entries[3]]
