"""What one function returns, or its path as text, is taken by the next."""

from pathlib import Path

from featurestore_trainers import compare, predict, report_runs, slide_attention, train


def test_runs_and_stores_may_be_objects_or_paths(planted, here):
    store, labels = planted
    runs = train(["abmil", "linear"], store, labels, "runs", target="kind", folds=2, verbose=False)
    assert compare(runs) != [] and [s.mean for s in compare(runs)] == [s.mean for s in compare("runs")]
    predict(runs[0], store, verbose=False).write("a.csv")
    predict("runs/abmil", str(store.location), verbose=False).write("b.csv")
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    slide_attention("runs/abmil", store, "s9.0").write("heat.png")
    assert Path("heat.png").is_file() and Path("heat.geojson").is_file()
    page = report_runs(runs[0], "report", heatmaps=1, verbose=False).read_text()
    assert "48 patients (normal: 24, tumour: 24)" in page
