"""Each option is one thing as a flag, a keyword and a line of a config file."""

import inspect
import json
import logging
import pydoc
from pathlib import Path

import pandas as pd
import pytest
import typer

from featurestore import FeatureStoreError
from featurestore.ingest import ingest
from featurestore_cli.main import app
from featurestore_trainers import train
from helpers import refused, succeeded

CONFIGS = {
    "c.toml": 'target = "kind"\n[train]\nfolds = 2\nepochs = 3\nbatch-size = 8\noption = {lr = 0.01}\n'
    "[ingest]\nmpp = 1",
    "c.yaml": "target: kind\ntrain:\n  folds: 2\n  epochs: 3\n  batch_size: 8\n  option: {lr: 1e-2}\n",
}


@pytest.mark.parametrize("function", [ingest, train])
def test_help_in_python_shows_every_option_with_the_commands_default(function):
    command = typer.main.get_command(app).commands[function.__name__]
    keywords, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    flags = {each.name: each for each in command.params if each.param_type_name == "option"}
    assert flags.keys() - keywords.keys() <= {"config", "dry_run", "as_json", "label_file"}
    for name in flags.keys() & keywords.keys():
        assert name in text
        if isinstance(keywords[name].default, int | float):
            assert keywords[name].default == flags[name].default, name


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_file_keywords_and_a_dataframe_give_one_run(planted, fs, here, name):
    Path(name).write_text(CONFIGS[name])
    store, labels = planted
    data = ["--store", store.location, "--labels", labels]
    succeeded(fs("train", "mean", *data, "--config", name, "--epochs", 1, "--out", "a"))
    assert json.loads(Path("a/run.json").read_text())["schedule"]["epochs"] == 1
    train("mean", store, pd.read_csv(labels), "b", target="kind", folds=2, epochs=1, batch_size=8, lr=0.01)
    assert Path("a/predictions.csv").read_text() == Path("b/predictions.csv").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epoks: 3", "epochs"),
        ("- 3", "by name"),
        ("a: [", "cannot be read"),
        ("folds: many", "--folds"),
        ("folds: !!python/object/apply:os.mkdir [made]", "--folds"),
    ],
)
def test_a_bad_config_file_is_refused(planted, fs, here, text, words):
    Path("c.yaml").write_text(text)
    refused(fs("train", "mean", "--labels", planted[1], "--out", "a", "--config", "c.yaml"), words)
    assert not Path("made").exists()


def test_a_dataframe_with_gaps_and_ids_in_its_index_reads_as_its_file(planted, tmp_path):
    table = pd.read_csv(planted[1]).set_index("patient")
    table["grade"] = table.kind.map({"normal": 0, "tumour": 1}).where(table.index != "p9")
    (run,) = train("linear", planted[0], table, tmp_path, target="grade", folds=2, verbose=False)
    assert run.settings.classes == ("0", "1") and len(run.settings.patients) == 47


@pytest.mark.parametrize(
    ("keywords", "words"),
    [({"time": "months"}, "`event`"), ({"target": "kind", "max_patches": 0}, "`max_patches`")],
)
def test_a_python_caller_hears_of_keywords_and_not_flags(planted, tmp_path, keywords, words):
    with pytest.raises(FeatureStoreError, match=words) as raised:
        train("mean", *planted, tmp_path, **keywords)
    assert "--" not in str(raised.value)


def test_a_misspelt_keyword_is_refused(planted, tmp_path):
    with pytest.raises(FeatureStoreError, match="Nearest: target"):
        train("mean", *planted, tmp_path, traget="kind")


def test_the_library_logs_and_does_not_print(planted, tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "featurestore"):
        train("linear", *planted, tmp_path, target="kind", folds=2)
    assert "48 patients" in caplog.text and not capsys.readouterr().out


def test_a_typed_option_replaces_only_its_own_value_in_the_file(planted, fs, here):
    Path("c.toml").write_text('target = "kind"\nfolds = 2\noption = {epochs = 1, weight-decay = 0.5}')
    data = ["--store", planted[0].location, "--labels", planted[1], "--out", "a"]
    succeeded(fs("train", "mean", *data, "--config", "c.toml", "-O", "weight_decay=0.25"))
    schedule = json.loads(Path("a/run.json").read_text())["schedule"]
    assert (schedule["epochs"], schedule["weight_decay"]) == (1, 0.25)
