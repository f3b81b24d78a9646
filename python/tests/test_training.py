"""Configs, reports, callbacks, logs, interrupts and checkpoints."""

import json
import logging
import pickle
import signal
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oxteam
from support import DEADLINE, command, make_clicks, make_config, weights, weights_from


def test_the_report_is_what_the_command_prints(clicks):
    pq.write_table(clicks, "clicks.parquet")
    Path("run.toml").write_text(command("init", "clicks.parquet", "--label", "click").stdout)
    one = "dataset.readers=1"
    expected = json.loads(command("train", "run.toml", "--json", "--set", one).stdout)
    for config in ["run.toml", oxteam.init("clicks.parquet", label="click")]:
        found = oxteam.train(config, overwrite=True, overrides=one)
        times = {"seconds": 0, "rows_per_s": 0}
        assert found | times == expected | times
    assert expected["eval"]["auc"] > 0.8


def test_infer_gives_the_metrics_of_an_evaluation(clicks):
    config, later = make_config(), make_clicks(500, seed=1)
    report = oxteam.train(config, clicks, eval_data=later)
    assert oxteam.infer(config, later)["train"] == pytest.approx(report["eval"])


def test_a_dict_may_hold_paths_numpy_and_none(clicks):
    config = make_config(Path("out"), batch_size=np.int64(64), quotes=np.True_, cache=None)
    config["model"]["settings"]["hidden"] = np.array([8])
    config["dataset"]["slots"] = tuple(config["dataset"]["slots"])
    config["dataset"]["slots"][3]["default"] = np.float32(0.5)
    assert weights_from(clicks, config) == weights_from(clicks)


def test_a_wrong_config_names_its_key(clicks):
    with pytest.raises(oxteam.ConfigError, match="unknown key `batchsize`.*batch_size"):
        oxteam.train(make_config(batchsize=3), clicks)
    with pytest.raises(oxteam.ConfigError, match=r"dataset.slots\[0\].name: .* cannot hold \{1\}"):
        oxteam.train(make_config(slots=[{"name": {1}}]), clicks)
    with pytest.raises(oxteam.ConfigError, match="cannot read the config none.toml"):
        oxteam.train("none.toml")
    loop = make_config()
    loop["dataset"]["slots"].append(loop)
    with pytest.raises(oxteam.ConfigError, match="contains itself"):
        oxteam.train(loop, clicks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "clik"}, "no column `clik`"),
        ({"label": "click", "model": "deep"}, "unknown value `deep`"),
        ({"label": "click", "types": {"shop": "int"}}, "`int` is no type"),
        ({"label": "click", "decimal_comma": True}, "for files"),
        ({"label": "click", "time": "at"}, "needs both --user and --item"),
        ({"user": "id", "item": "item", "time_format": "%Y"}, "needs --time"),
    ],
)
def test_init_refuses_wrong_arguments(arguments, message, clicks):
    with pytest.raises(oxteam.ConfigError, match=message):
        oxteam.init(clicks, **arguments)


def test_texts_are_not_guessed_from_other_types(clicks):
    for arguments in [{"label": 2}, {"positive": [1]}, {"overrides": {"trainer.epochs": 3}}]:
        with pytest.raises(TypeError, match="expected a text or a list of texts"):
            oxteam.init(clicks, **arguments)


def test_init_takes_types_joins_and_settings(clicks):
    pq.write_table(pa.table({"number": range(9), "town": list("abcabcabc")}), "shops.parquet")
    config = oxteam.init(
        clicks,
        label="click",
        types={"price": "skip"},
        join={"shop": "shops.parquet"},
        model="deepfm",
        overrides="model.settings.dim=4",
    )
    types = {it["name"]: it["type"] for it in config["dataset"]["slots"]}
    assert (types["price"], types["town"]) == ("skip", "category")
    assert config["model"] == {"preset": "deepfm", "settings": {"dim": 4, "labels": ["click"]}}


def test_a_failed_run_is_a_run_error(clicks):
    config = make_config() | {"dump": {"fields": ["pred"], "converter": "exit 3"}}
    with pytest.raises(oxteam.RunError, match="exit 3") as raised:
        oxteam.train(config, clicks)
    # As when it comes from a process of `multiprocessing`.
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), oxteam.Error)


def test_the_callback_gets_each_epoch_on_the_callers_thread(clicks):
    seen = []
    report = oxteam.train(
        make_config(),
        clicks,
        eval_data=clicks[:100],
        on_epoch=lambda epoch: seen.append((threading.get_ident(), epoch)),
    )
    assert [(thread, it["epoch"]) for thread, it in seen] == [
        (threading.get_ident(), epoch) for epoch in range(2)
    ]
    assert (seen[1][1]["train"], seen[1][1]["eval"]) == (report["train"], report["eval"])


@pytest.mark.parametrize("last", [0, 1])
def test_the_callbacks_exception_ends_the_run(last, clicks):
    seen = []

    def fail(epoch):
        seen.append(epoch["epoch"])
        if epoch["epoch"] == last:
            raise LookupError("mine")

    with pytest.raises(LookupError, match="mine"):
        oxteam.train(make_config(), clicks, on_epoch=fail)
    assert seen[-1] == last and not Path("out/model").exists()


def test_logs_go_to_logging_and_nothing_is_printed(clicks, caplog, capfd):
    config = make_config() | {"eval": {"holdout": 0.1}}
    with caplog.at_level(logging.INFO, "oxteam"):
        oxteam.train(config, clicks, eval_data=clicks)
    starts = [(it.name, it.levelname, it.getMessage()[:26]) for it in caplog.records]
    assert ("oxteam", "WARNING", "eval.holdout has no effect") in starts
    assert [level for _, level, text in starts if text.startswith("epoch 2/2 in")] == ["INFO"]
    assert capfd.readouterr() == ("", "")


def test_python_runs_during_training_and_ctrl_c_saves_a_checkpoint(clicks):
    """The signal comes from a second thread in the middle of a run that would go on for hours."""
    config, started, epochs = make_config(), threading.Event(), []
    config["trainer"]["epochs"] = 1_000_000

    def interrupt():
        started.wait(DEADLINE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def note(epoch):
        epochs.append(epoch["epoch"])
        started.set()

    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt) as raised:
        oxteam.train(config, clicks, on_epoch=note)
    thread.join()
    assert "out/checkpoints/checkpoint-" in raised.value.__notes__[0]
    assert oxteam.load("out/checkpoints").predict(clicks)["pred"].shape == (len(clicks),)


def stop_after_an_epoch(config, data):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        oxteam.train(config, data, on_epoch=stop)


def test_a_run_resumes_on_the_same_rows_from_another_library(clicks):
    config = make_config(shuffle="local")
    expected = weights_from(clicks, make_config("whole", shuffle="local"))
    stop_after_an_epoch(config, pa.Table.from_batches(clicks.to_batches(max_chunksize=70)))
    epochs = []
    oxteam.train(config, pl.DataFrame(clicks), resume=True, on_epoch=epochs.append)
    assert weights() == expected and [it["epoch"] for it in epochs] == [1]


def test_a_run_does_not_resume_on_other_rows(clicks):
    stop_after_an_epoch(make_config(), clicks)
    items = clicks["item"].to_pylist()
    items[2500] = "another"
    for other in [clicks.set_column(2, "item", pa.array(items)), clicks[:-1], clicks[::-1]]:
        with pytest.raises(oxteam.ConfigError, match="the content of <data> is not the same"):
            oxteam.train(make_config(), other, resume=True)


def test_an_earlier_model_is_not_overwritten_unasked(clicks):
    oxteam.train(make_config(), clicks)
    with pytest.raises(oxteam.ConfigError, match="overwrite"):
        oxteam.train(make_config(), clicks)


def test_two_threads_train_at_once(clicks):
    """Neither leaves its callback before the other has reached its own."""
    both, found = threading.Barrier(2, timeout=DEADLINE), {}

    def run(name):
        found[name] = weights_from(clicks, make_config(name), on_epoch=lambda _: both.wait())

    threads = [threading.Thread(target=run, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found["a"] == found["b"]
