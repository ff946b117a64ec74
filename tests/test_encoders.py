import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import timm
import torch
from safetensors.torch import load_file

from featurestore import FeatureStoreError
from featurestore.errors import SlideError
from featurestore.ingest import ScaleOption, draw_tissue, network
from featurestore.ingest.embed import Embedder, make_recipe
from featurestore.ingest.encoders import PRESETS, resolve_encoder
from featurestore.ingest.engines import EnginePlan, TorchEngine, plan_engine
from featurestore.ingest.network import PatchNetwork, load_network
from helpers import Payload, cosines


@pytest.fixture(scope="module")
def patches():
    return list(draw_tissue(256, 256 * 5, seed=0, foci=1).reshape(5, 256, 256, 3))


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_its_stated_width(name):
    with torch.device("meta"):
        model = PatchNetwork(PRESETS[name], 256)
        size = PRESETS[name].crop_px
        assert model._pool(model.model, torch.zeros(2, 3, size, size)).shape == (2, PRESETS[name].width)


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
    program = "from featurestore.ingest.encoders import resolve_encoder; resolve_encoder('uni')"
    environment = {**os.environ, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "hf auth login" in ended.stderr and "--weights" in ended.stderr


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

    embedder = Embedder(Wild(), recipe, cores=2)
    for _ in range(2):  # The first failure must not keep the encoder's turn.
        with pytest.raises(SlideError, match="not finite in float16"):
            list(embedder.embed_slide(slides / "a.svs", [20], ScaleOption()))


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
