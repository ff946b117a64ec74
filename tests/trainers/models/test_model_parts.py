"""Pieces of the models against known answers and plain versions."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from pandas import DataFrame

from featurestore_trainers import Bags, Case, Segments, group_patches
from featurestore_trainers.data.groups import augment_keys
from featurestore_trainers.models import layers
from featurestore_trainers.models.base import Attention, Output
from featurestore_trainers.models.clam import ClamSb
from featurestore_trainers.models.ht_mil import roughness
from featurestore_trainers.models.transmil import NystromAttention
from featurestore_trainers.models.zoommil import perturbed_top_k
from featurestore_trainers.tasks import Classification, Survival
from featurestore_trainers.tasks.survival import _ridge_cox

cells = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 20), st.integers(0, 20)), min_size=1, unique=True
)


def bags_of(triples):
    """One case a slide, from (slide, u, v)."""
    keys = torch.tensor(sorted(triples))
    count = int(keys[:, 0].max()) + 1
    return Bags(torch.zeros(len(keys), 1), keys[:, 1:], keys[:, 0], keys[:, 0], count, ("s",) * count, 20)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(-3, 3)), min_size=1))
def test_segment_operations_equal_a_loop(rows):
    index, scores = torch.tensor(rows).T
    segments, scores = Segments(index, int(index.max()) + 1), scores.float()
    weights, top = segments.softmax(scores), set(segments.top(scores, 2).tolist())
    means = segments.mean(scores[:, None])
    for number in index.unique():
        own = (index == number).nonzero()[:, 0].tolist()
        torch.testing.assert_close(weights[own], scores[own].softmax(0))
        torch.testing.assert_close(means[number, 0], scores[own].mean())
        assert top & set(own) == set(sorted(own, key=lambda row: -scores[row])[:2])


@given(cells, st.sampled_from([1, 2, 4, 8]))
def test_groups_are_the_occupied_squares_of_each_slide(triples, size):
    groups = group_patches(bags_of(triples), size)
    squares = torch.cat([groups.slide[:, None], groups.uv], 1)
    assert squares[groups.members.index].tolist() == [
        [s, u // size, v // size] for s, u, v in sorted(triples)
    ]
    assert len(squares) == len({(s, u // size, v // size) for s, u, v in triples})
    assert torch.equal(groups.cases.index, groups.slide)


@given(cells)
def test_augmentation_keeps_distances_on_each_slide(triples):
    bags = bags_of(triples)
    moved = augment_keys(bags, 4).uv
    same_slide = bags.slide[:, None] == bags.slide
    before, after = ((uv[:, None] - uv).square().sum(2)[same_slide] for uv in (bags.uv, moved))
    assert moved.min() >= 0 and torch.equal(before, after)


def test_roughness_has_the_known_value_and_stays_within_a_slide():
    groups = group_patches(bags_of([(s, u, v) for s in (0, 1) for u in (0, 1) for v in (0, 1)]), 1)
    weights = torch.tensor([0.4, 0.3, 0.2, 0.1, 0.25, 0.25, 0.25, 0.25])
    assert roughness(weights, groups).tolist() == pytest.approx([1 / 3, 0])


def test_survival_loss_and_risk_have_the_known_values():
    survival, logits = (
        Survival(bin_edges=(1.0, 2.0, 3.0), censored_weight=0.6),
        torch.tensor([[-1, 0, 0.5, 2]]),
    )
    known = {1: [1.313262, 1.006409, 1.480486, 2.107414], 0: [0.187957, 0.603845, 1.188292, 2.464448]}
    for event, losses in known.items():
        assert [survival.loss(logits, torch.tensor([[b, event]])).item() for b in range(4)] == pytest.approx(
            losses, abs=1e-5
        )
    assert survival.loss(logits.repeat(2, 1), torch.tensor([[2, 1], [2, 0]])).item() == pytest.approx(
        1.334389, abs=1e-5
    )
    assert survival.scores(logits).item() == pytest.approx(-1.251040, abs=1e-5)


def test_bins_are_the_quartiles_of_event_times():
    times, censored = [2, 5, 7, 10, 14, 20, 26, 33, 41, 60], {7, 20, 33, 60}
    patients = [Case(str(time), time=time, event=time not in censored) for time in times]
    assert Survival().fitted(patients, {"censored_weight": 1}).bin_edges == (6.25, 12, 23)
    assert Survival(bin_edges=(6.25, 12, 23)).targets(patients)[:, 0].tolist() == [
        0,
        0,
        1,
        1,
        2,
        2,
        3,
        3,
        3,
        3,
    ]
    assert Survival().fitted([Case("a", time=3, event=True)] * 5, {"censored_weight": 1}).bin_edges == (3,)


def test_large_products_equal_torchs_own(monkeypatch):
    monkeypatch.setattr(layers, "_HAS_AVX512", True)
    layer, rows = layers.Linear(512, 700), torch.randn(600, 512, requires_grad=True)
    results = layer(rows), torch.nn.functional.linear(rows, layer.weight, layer.bias)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(result.square().mean(), [rows, *layer.parameters()]) for result in results
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("length", [2, 50, 256, 300, 700])
def test_nystrom_attention_equals_the_fully_padded_form(length):
    torch.manual_seed(0)
    layer, tokens = NystromAttention().eval(), torch.randn(length, 512)
    padded = torch.nn.functional.pad(layer.norm(tokens), (0, 0, -length % 256, 0))
    q, k, v = (part.view(-1, 8, 64).transpose(0, 1) for part in layer.project(padded).chunk(3, 1))
    q = q / 8
    q_marks, k_marks = q.reshape(8, 256, -1, 64).mean(2), k.reshape(8, 256, -1, 64).mean(2)
    a, eye = (q_marks @ k_marks.mT).softmax(2), torch.eye(256)
    z = a.mT / (a.sum(2).max() * a.sum(1).max())
    for _ in range(6):
        z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
    attended = (q @ k_marks.mT).softmax(2) @ z @ (q_marks @ k.mT).softmax(2) @ v + layer.residual(v)
    expected = layer.merge(attended.transpose(0, 1).flatten(1))[-length:]
    torch.testing.assert_close(layer(tokens)[0], expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(layer(tokens, first_only=True)[0], expected[:1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("subtyping", [False, True])
def test_clams_instance_loss_equals_a_loop(subtyping):
    torch.manual_seed(0)
    model, sizes, truth = ClamSb(4, Classification(("a", "b", "c")), subtyping=subtyping), [30, 5], [2, 0]
    bags = bags_of([(case, u, 0) for case, size in enumerate(sizes) for u in range(size)])
    patches, weights = torch.randn(35, 512), torch.rand(35)
    losses = defaultdict(list)
    for case, (rows, own) in enumerate(zip(patches.split(sizes), weights.split(sizes), strict=True)):
        k = min(8, len(rows) // 2)
        logits = model.instance_heads(rows[torch.cat([own.topk(k).indices, (-own).topk(k).indices])]).view(
            -1, 3, 2
        )
        for label in range(3) if subtyping else [truth[case]]:
            wanted = torch.tensor([1] * k + [0] * k if label == truth[case] else [0] * k)
            losses[case].append(
                torch.nn.functional.cross_entropy(logits[: len(wanted), label], wanted).item()
            )
    output = Output(torch.zeros(2, 3), [Attention(bags, weights)], {"patches": patches})
    expected = 0.7 * math.log(3) + 0.3 * np.mean(list(losses.values()))
    assert model.loss(output, torch.tensor(truth)[:, None]).item() == pytest.approx(expected, abs=1e-5)


def test_perturbed_top_k_is_hard_when_clear_and_has_a_gradient_when_close():
    torch.manual_seed(0)
    torch.testing.assert_close(perturbed_top_k(torch.tensor([0.3, 0.1, 0.6]), 2), torch.eye(3)[[0, 2]])
    weights = torch.tensor([0.5, 0.5], requires_grad=True)
    perturbed_top_k(weights, 1)[0, 0].backward()
    # The chance of winning has the slope of a normal density whose spread is 0.002 × √2.
    assert weights.grad.tolist() == pytest.approx([141, 0], abs=60)


def test_ridge_cox_agrees_with_lifelines():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((120, 4))
    features = (features - features.mean(0)) / features.std(0, ddof=1)
    times, events = rng.exponential(np.exp(-features[:, 0])), rng.random(120) < 0.7
    patients = [Case("", time=time, event=event) for time, event in zip(times, events, strict=True)]
    fitted = CoxPHFitter(penalizer=10 / 120).fit(DataFrame(features).assign(t=times, e=events), "t", "e")
    np.testing.assert_allclose(_ridge_cox(features, patients, 10), fitted.params_, atol=1e-3)


@pytest.mark.parametrize("rate", [0.05, 0.25])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    result = layers.Dropout(rate)(torch.ones(50001, 4))
    assert (result == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert result.mean().item() == pytest.approx(1, abs=0.005)
    assert (result.T.corrcoef() - torch.eye(4)).abs().max() < 0.02
