from itertools import pairwise

import numpy as np
import pytest
import torch

from featurestore_trainers import Pyramid
from featurestore_trainers.models.layers import sinusoids
from featurestore_trainers.models.paths import Paths
from featurestore_trainers.tasks import Survival
from helpers import LEVELS, random_levels
from made_stores import store_of
from plain_paths import PlainPaths, dense_grids

SURVIVAL = Survival(bin_edges=(1.0, 2.0, 3.0), censored_weight=0.6)
SLIDES = ["large", "medium", "tiny"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng = np.random.default_rng(0)
    slides = {
        name: random_levels(rng, 32, size, 100, LEVELS[:5])
        for name, size in zip(SLIDES, (3000, 60, 2), strict=True)
    }
    slides["coarse"] = {level: slides["medium"][level] for level in LEVELS[:4]}
    slides["unnested"] = {**slides["tiny"], 2.5: (slides["medium"][2.5][0] + 64, slides["medium"][2.5][1])}
    return store_of(tmp_path_factory.mktemp("paths"), slides, 32)


def batch(store, slides=SLIDES):
    return Pyramid.join([Pyramid.load(store, slide, 0.625) for slide in slides])


def as_plain(ours, of):
    """Our parameters, or their gradients, under the plain version's names."""
    get = {name: of(parameter) for name, parameter in ours.named_parameters()}
    joined = torch.cat([get["cell.from_patch.weight"], get["cell.from_parent.weight"]], 1).split(
        ours.cell.gate_widths
    )
    plain = {f"gates.{n}.weight": part for n, part in enumerate(joined)}
    plain |= {
        f"gates.{n}.bias": b for n, b in enumerate(get["cell.from_patch.bias"].split(ours.cell.gate_widths))
    }
    renames = {
        "cell.": "", "summariser.": "", "attention.project.": "attention.in_proj_", "merge": "out_proj",
        "to_token": "project", "token_bias": "project.bias", "mlp.0": "widen", "mlp.3": "narrow",
        "attention_norm": "norms.0", "bias_norm": "norms.1", "mlp_norm": "norms.2",
    }  # fmt: skip
    for name, value in get.items():
        if "from_pa" not in name:
            for old, new in renames.items():
                name = name.replace(old, new)
            plain[name] = value
    return plain


def test_outputs_and_gradients_equal_the_plain_padded_version(store):
    torch.manual_seed(0)
    ours, plain = Paths(32, SURVIVAL).eval(), PlainPaths(32, 4).eval()
    for parameter in ours.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    plain.load_state_dict(as_plain(ours, lambda parameter: parameter.data))
    logits = ours(batch(store)).logits, plain([dense_grids(store, slide, LEVELS[:5]) for slide in SLIDES])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    for each in logits:
        SURVIVAL.loss(each, torch.tensor([[0, 1], [2, 0], [3, 1]])).backward()
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(
        as_plain(ours, lambda parameter: parameter.grad), expected, atol=2e-5, rtol=1e-3
    )


def test_the_parameter_count_is_the_papers_less_its_dead_weights():
    assert sum(parameter.numel() for parameter in Paths(1024, SURVIVAL).parameters()) == 7_236_617


def test_positions_have_the_known_values():
    position = sinusoids(torch.tensor([[5, 3]]), 64, 64)[0, [0, 1, 2, 3, 62, 64, 65, 66]]
    expected = [0.1411, -0.99, 0.5173, -0.8558, 0.0346, -0.9589, 0.2837, -0.9277]
    assert position.tolist() == pytest.approx(expected, abs=1e-4)


def test_only_the_children_of_the_top_k_are_read_in_one_lookup_a_level(store, monkeypatch):
    pyramid, asked, lookup = batch(store), [], store.lookup
    monkeypatch.setattr(
        store, "lookup", lambda requests, *a, **k: asked.append(requests) or lookup(requests, *a, **k)
    )
    levels = Paths(32, SURVIVAL, top_k=3).eval()(pyramid).attention
    assert len(asked) == 4 and all(len(keys) <= 12 for requests in asked for _, keys in requests)
    for above, below in pairwise(levels):
        own = (above.bags.case == 0).nonzero()[:, 0]
        best = above.bags.uv[own[above.weights[own].topk(3).indices]]
        assert set(map(tuple, (below.bags.uv[below.bags.case == 0] // 2).tolist())) == set(
            map(tuple, best.tolist())
        )


def test_absent_levels_are_skipped_and_orphans_restart(store):
    torch.manual_seed(0)
    full, shorter = Paths(32, SURVIVAL).eval(), Paths(32, SURVIVAL, LEVELS[:4]).eval()
    shorter.load_state_dict({k: v for k, v in full.state_dict().items() if "feature_" not in k}, strict=False)
    output = full(batch(store, ["coarse", "unnested"]))
    torch.testing.assert_close(
        output.logits[:1], shorter(batch(store, ["medium"])).logits, atol=1e-5, rtol=1e-4
    )
    assert output.attention[2].bags.segments.sizes[1] == len(store.keys("unnested", 2.5))
    torch.testing.assert_close(output.logits[:1], full(batch(store, ["coarse"])).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("context", ["neither", "hierarchical", "slide-level", "both"])
def test_no_ablation_selects_with_untrained_weights(store, context):
    model = Paths(32, SURVIVAL, context=context)
    model(batch(store)).logits.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    assert (model.cell is not None) == (context in ("hierarchical", "both"))


def test_random_selection_ignores_importance_and_repeats_in_prediction(store):
    first, second = (
        Paths(32, SURVIVAL, selection="random").eval()(batch(store)).attention[0] for _ in range(2)
    )
    assert torch.equal(first.selected, second.selected)
    twins = (
        Paths(32, SURVIVAL, selection="random", top_k=3)
        .eval()(batch(store, ["medium", "coarse"]))
        .attention[0]
    )
    assert not torch.equal(*twins.bags.uv[twins.selected].chunk(2))
    assert not torch.equal(first.selected, first.bags.segments.top(first.weights, 20))


def test_an_ensemble_reads_no_more_than_one_model(store):
    outputs = Paths.ensemble([Paths(32, SURVIVAL).eval() for _ in range(3)], batch(store, ["large"]))
    assert all(output.attention[4].bags is outputs[0].attention[4].bags for output in outputs)
    assert not torch.allclose(outputs[0].logits, outputs[1].logits)
