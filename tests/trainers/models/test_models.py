"""The contract that every model keeps."""

import numpy as np
import pytest
import torch

from featurestore import FeatureStoreError
from featurestore_trainers import MODELS, LabelColumns, Pyramid, Run, predict, slide_attention, train
from featurestore_trainers.tasks import Classification, Survival
from helpers import LEVELS, random_levels
from made_stores import store_of

TASKS = {"auc": LabelColumns(target="kind"), "c_index": LabelColumns(time="months", event="dead")}
QUICK = {"epochs": 6, "lr": 5e-4, "batch_size": 4, "patience": 0}
SLOW_LEARNERS = {"mean": 0.05, "max": 0.05, "dsmil": 0.005, "gcn-mil": 0.002, "deepattnmisl": 0.001}


def batch_of(store, cases, model):
    return Pyramid.join([Pyramid.load(store, case, model.magnifications[0]) for case in cases])


@pytest.mark.parametrize("metric", TASKS)
@pytest.mark.parametrize("name", MODELS)
def test_it_learns_a_planted_signal_and_survives_saving(planted, tmp_path, name, metric):
    store, labels = planted
    options = QUICK | ({"lr": SLOW_LEARNERS[name], "epochs": 12} if name in SLOW_LEARNERS else {})
    train(name, store, labels, tmp_path, TASKS[metric], folds=2, options=options, verbose=False)
    run = Run(tmp_path)
    assert run.metrics["metric"] == metric
    assert run.metrics["mean"] > {"auc": 0.9, "c_index": 0.7}[metric]

    patients, scores = run.out_of_fold()[1]
    again = {row["patient"]: row for row in predict(run, store, fold=1, verbose=False).rows}
    column = "p_tumour" if metric == "auc" else "risk"
    np.testing.assert_allclose([again[patient.id][column] for patient in patients], scores[:, -1], atol=1e-4)
    heat = slide_attention(run, store, "s1.0").heat()
    assert np.isfinite(np.concatenate(heat)).all() and len(heat) == len(run.settings.magnifications)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    rng = np.random.default_rng(0)
    sizes = {"one": 1, "few": 7, "many": 400}
    slides = {name: random_levels(rng, 16, size, 90, LEVELS) for name, size in sizes.items()}
    return store_of(tmp_path_factory.mktemp("uneven"), slides, 16)


@pytest.mark.parametrize("name", MODELS)
def test_a_case_gives_the_same_alone_and_in_any_batch(uneven, name):
    torch.manual_seed(0)
    model = MODELS[name](16, Classification(("a", "b", "c"))).eval()
    cases = ["one", "many", ("few", "one"), "few"]
    with torch.no_grad():
        together = model(batch_of(uneven, cases, model)).logits
        alone = torch.cat([model(batch_of(uneven, [case], model)).logits for case in cases])
    assert together.shape == (4, 3)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "objective",
    [Classification(("a", "b")), Survival(bin_edges=(1.0, 2.0, 3.0))],
    ids=["classes", "survival"],
)
@pytest.mark.parametrize("name", MODELS)
def test_every_weight_gets_a_gradient_under_mixed_precision(uneven, name, objective):
    torch.manual_seed(0)
    model = MODELS[name](16, objective)
    for cases in (["one"], ["one", "many"]):
        batch = batch_of(uneven, cases, model)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.loss(model(batch), torch.tensor([[0, 1], [1, 0]])[: len(cases)])
        loss.backward()
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.needs_coordinates])
def test_spatial_models_refuse_bags_without_coordinates(planted, tmp_path, name):
    store = store_of(tmp_path, {"s0.0": random_levels(np.random.default_rng(0), 16)}, 16, coordinates="none")
    with pytest.raises(FeatureStoreError, match="has no coordinates"):
        train(name, store, planted[1], tmp_path / "run", TASKS["auc"], verbose=False)
