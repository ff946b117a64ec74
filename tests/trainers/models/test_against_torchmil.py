"""The baselines against torchmil's, with the same weights. Ours see a batch, and theirs a bag at a time.

torchmil's models have one output and leave the layers around the pooling to the caller, so those are added
from plain torch. Its graph models are other methods than GCN-MIL, and it has none of our other baselines.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from featurestore_trainers import MODELS, Bags
from featurestore_trainers.tasks import Classification, Survival

torchmil = pytest.importorskip("torchmil")
models = pytest.importorskip("torchmil.models")

WIDTH = 24
TWO_CLASSES = Classification(("a", "b"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(name, task=TWO_CLASSES, **options):
    """Fresh weights attend almost evenly and leave biases and norms trivial, which would hide mistakes."""
    model = MODELS[name](WIDTH, task, **options).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(2) if weight.dim() > 1 else weight.add_(0.1 * torch.randn_like(weight))
    return model


def batch_of(sizes):
    """Each bag's features row by row, a batch that holds them shuffled, and the rows that undo that."""
    bags = [torch.randn(size, WIDTH) for size in sizes]
    case = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    place = torch.cat([torch.arange(size) for size in sizes])
    order = (case + torch.rand(len(case)) / 2).argsort()
    uv = torch.stack([place % 7, place // 7], dim=1)
    top = Bags(torch.cat(bags)[order], uv[order], case, case, len(sizes), ("s",) * len(sizes), 20)
    return [bag[None] for bag in bags], SimpleNamespace(top=top), order.argsort()


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def copy_of(layer, rows=slice(None)):
    return linear(layer.weight[rows], layer.bias[rows])


def gated(kind, ours, **options):
    """torchmil's score has no bias, which the softmax cancels."""
    embed = nn.Sequential(copy_of(ours.embed[0]), nn.ReLU())
    theirs = kind((WIDTH,), att_dim=256, gated=True, feat_ext=embed, **options).eval()
    theirs.pool.fc1 = copy_of(ours.pool.branches, slice(256))
    theirs.pool.fc_gated = copy_of(ours.pool.branches, slice(256, None))
    theirs.pool.fc2.load_state_dict({"weight": ours.pool.score.weight})
    return theirs


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "pool"), [("mean", "MeanPool"), ("max", "MaxPool")])
def test_mean_and_max_pooling(name, pool):
    ours, (bags, batch, _) = make(name), batch_of([1, 40, 300])
    expected = torch.cat([ours.head(getattr(torchmil.nn, pool)()(bag)) for bag in bags])
    assert_same(ours(batch).logits, expected)
    condensed = ours.condensed(Bags(bags[2][0], *[torch.zeros(300, dtype=int)] * 3, 1, ("s",), 20))
    assert_same(ours(SimpleNamespace(top=condensed)).logits, expected[2:])


def test_abmil_logits_attention_and_gradient():
    ours, (bags, batch, rows) = make("abmil"), batch_of([1, 40, 300])
    theirs = gated(models.ABMIL, ours)
    theirs.classifier = nn.Sequential(copy_of(ours.head[0][0]), nn.ReLU(), copy_of(ours.head[1]))
    logits, scores = zip(*(theirs(bag, return_att=True) for bag in bags), strict=True)
    output, truth = ours(batch), torch.tensor([0, 1, 1])
    assert_same(output.logits, torch.cat(logits))
    assert_same(output.attention[0].weights[rows], torch.cat([each[0].softmax(0) for each in scores]))
    ours.loss(output, truth[:, None]).backward()
    nn.functional.cross_entropy(torch.cat(logits), truth).backward()
    assert_same(ours.embed[0].weight.grad, theirs.feat_ext[0].weight.grad)


@pytest.mark.parametrize("subtyping", [True, False])
def test_clam_logits_and_instance_loss(subtyping):
    """torchmil always counts the other class, and sums over classes and bags where CLAM averages.

    Its instance loss is the smooth SVM, so CLAM's default of cross-entropy is put in its place. In a bag of
    under 16 patches its most and least attended overlap and ours do not, so no bag here is that small.
    """
    ours, (bags, batch, _) = make("clam-sb", subtyping=subtyping), batch_of([16, 40, 300])
    theirs, truth = gated(models.CLAM_SB, ours, k_sample=8), torch.tensor([0, 1, 1])
    theirs.classifier = copy_of(ours.head)
    theirs.inst_classifiers = nn.ModuleList(copy_of(ours.instance_heads, slice(n, n + 2)) for n in (0, 2))
    del theirs.inst_loss_fn
    theirs.inst_loss_fn = lambda logits, wanted: nn.functional.cross_entropy(logits, wanted[:, 0].long())
    logits, instance_losses = [], []
    for bag, label in zip(bags, truth, strict=True):
        logit, scores, patches = theirs(bag, return_att=True, return_emb=True)
        logits.append(logit)
        instance_losses.append(
            theirs.compute_inst_loss(scores, patches, label[None]) / 2
            if subtyping
            else theirs.inst_eval(scores[0], patches[0], theirs.inst_classifiers[label])[0]
        )
    output, bag_loss = ours(batch), nn.functional.cross_entropy(torch.cat(logits), truth)
    assert_same(output.logits, torch.cat(logits))
    assert_same(ours.loss(output, truth[:, None]), 0.7 * bag_loss + 0.3 * torch.stack(instance_losses).mean())


def dsmil_for_each_output(ours):
    """Our head reads every class's vector, as DS-MIL's does. Each of torchmil's sees just its own."""
    outputs = ours.task.outputs
    with torch.no_grad():
        ours.head.weight *= torch.eye(outputs).repeat_interleave(WIDTH, dim=1)
    for n in range(outputs):
        theirs = models.DSMIL((WIDTH,), att_dim=128, nonlinear_q=True).eval()
        theirs.q_nn.load_state_dict(ours.query.state_dict())
        theirs.inst_classifier = copy_of(ours.instance_head, [n])
        theirs.bag_classifier = linear(
            ours.head.weight[[n], n * WIDTH : (n + 1) * WIDTH], ours.head.bias[[n]]
        )
        yield theirs


def test_dsmil_logits_attention_and_loss():
    """Classes are predicted from the bag stream, as in DS-MIL's code. torchmil averages the two streams."""
    ours, (bags, batch, rows) = make("dsmil", Classification(("a", "b", "c"))), batch_of([1, 40, 300])
    theirs, truth = list(dsmil_for_each_output(ours)), torch.tensor([2, 0, 1])
    output, losses, heat = ours(batch), [], []
    for bag, label, logits in zip(bags, truth, output.logits, strict=True):
        assert_same(logits, torch.cat([each(bag) for each in theirs]))
        heat.append(theirs[logits.argmax()](bag, return_att=True)[1].flatten())
        for n, each in enumerate(theirs):
            losses += each.compute_loss((label == n)[None], bag)[1].values()
    assert_same(output.attention[0].weights[rows], torch.cat(heat))
    assert_same(ours.loss(output, truth[:, None]), torch.stack(losses).mean())


def test_dsmil_averages_both_streams_for_survival():
    ours, (bags, batch, _) = make("dsmil", Survival(bin_edges=(1, 2, 3))), batch_of([1, 40, 300])
    theirs = list(dsmil_for_each_output(ours))
    assert_same(
        ours(batch).logits, torch.stack([torch.cat([t.predict(bag) for t in theirs]) for bag in bags])
    )


# Far fewer tokens than landmarks, and runs of two and of three with padding that ends inside a run.
@pytest.mark.parametrize("sizes", [[1, 40], [300, 570]])
def test_transmil_logits(sizes):
    """torchmil lacks three parts of TransMIL: the first ReLU, attention's last map and its convolution of V.

    The first two are added to it, and the third is zeroed in ours.
    """
    ours, (bags, batch, _) = make("transmil"), batch_of(sizes)
    embed = nn.Sequential(copy_of(ours.embed[0]), nn.ReLU())
    theirs = models.TransMIL((WIDTH,), att_dim=512, n_heads=8, n_landmarks=256, feat_ext=embed).eval()
    theirs.cls_token = nn.Parameter(ours.token.detach()[None])
    for own, layer in zip((ours.first, ours.second), theirs.layers, strict=True):
        nn.init.zeros_(own.residual.weight)
        layer.norm1.load_state_dict(own.norm.state_dict())
        layer.att_module.qkv_nn.load_state_dict(own.project.state_dict())
        layer.att_module.out_proj = copy_of(own.merge[0])
    for own, name in zip(ours.positions, ("proj", "proj1", "proj2"), strict=True):
        getattr(theirs.pos_layer, name).load_state_dict(own.state_dict())
    theirs.norm.load_state_dict(ours.head[0].state_dict())
    theirs.classifier = copy_of(ours.head[1])
    with torch.no_grad():
        assert_same(ours(batch).logits, torch.cat([theirs(bag) for bag in bags]))
