"""Scoring, recommending, and reading tables."""

import io
import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oxteam
from support import DEADLINE, command, make_config, make_log


@pytest.fixture(scope="module")
def folder(clicks, tmp_path_factory):
    output = tmp_path_factory.mktemp("model") / "out"
    oxteam.train(make_config(output), clicks)
    return output / "model"


def printed(*arguments):
    return pd.read_csv(io.StringIO(command(*arguments).stdout), sep="\t", header=None)


def test_scores_are_those_of_the_command_in_the_order_of_the_rows(folder, clicks):
    pq.write_table(clicks, "clicks.parquet")
    expected, model = printed("predict", folder, "clicks.parquet"), oxteam.load(folder)
    scores = model.predict(clicks.to_pandas().drop(columns=["click", "id"]))
    assert list(scores) == model.outputs == ["pred"]
    assert scores["pred"].dtype == np.float32 and scores["pred"].flags.writeable
    np.testing.assert_array_equal(scores["pred"], expected[1].astype(np.float32))
    of_file = model.predict(Path("clicks.parquet"))
    assert list(of_file["ins_id"]) == list(expected[0])
    np.testing.assert_array_equal(of_file["pred"], scores["pred"])


def test_outputs_keep_their_shapes_even_without_rows(clicks):
    config = make_config()
    layers = [
        {"name": "vector", "op": "embedding", "inputs": ["item"], "table": "items"},
        {"name": "logit", "op": "linear", "inputs": ["vector"], "units": 1},
        {"name": "loss", "op": "sigmoid_cross_entropy", "inputs": ["logit", "click"]},
    ]
    tables, outputs = [{"name": "items", "dim": 3}], ["logit", "vector", "tags"]
    config["model"] = {"layers": layers, "tables": tables, "loss": "loss", "outputs": outputs}
    oxteam.train(config | {"optimizer": {"type": "sgd", "learning_rate": 0.1}}, clicks)
    model = oxteam.load("out/model")
    for rows in [0, 1, 200]:
        shapes = {name: it.shape for name, it in model.predict(clicks[:rows]).items()}
        assert shapes == {"logit": (rows,), "vector": (rows, 3), "tags": (rows,)}

    scores, row = model.predict(clicks), clicks.to_pylist()[2]
    assert list(scores["tags"][2]) == [oxteam.category_id("tags", it) for it in row["tags"]] != []
    ids, vectors = model.table("items")
    assert model.tables == ["items"] and (ids.dtype, vectors.shape) == (np.uint64, (40, 3))
    place = np.searchsorted(ids, np.uint64(oxteam.category_id("item", row["item"])))
    np.testing.assert_array_equal(vectors[place], scores["vector"][2])
    with pytest.raises(oxteam.ConfigError, match="itms"):
        model.table("itms")


def test_a_model_of_multislot_files_scores_a_frame():
    command("synth", "demo", "--rows", "2000")
    oxteam.train("demo/train.toml")
    model, file = oxteam.load("demo/out/model"), next(Path("demo/test").iterdir())
    columns = {name: [] for name in ["id", "click", "dense", "user", "item", "tags"]}
    for line in file.read_text().splitlines():
        words = iter(line.split())
        for column in columns.values():
            column.append([next(words) for _ in range(int(next(words)))])
    del columns["id"]
    np.testing.assert_array_equal(
        model.predict(pa.table(columns))["pred"], model.predict(file)["pred"]
    )


def test_scores_that_would_not_match_their_rows_are_refused(folder, clicks):
    prices = clicks["price"].cast(pa.string()).to_pylist()
    prices[10] = "dear"
    bad = clicks.set_column(4, "price", pa.array(prices))
    with pytest.raises(oxteam.DataError, match="<data>, row 11: .*dear"):
        oxteam.load(folder).predict(bad)
    with pytest.raises(oxteam.DataError, match="has 3000 rows, but they give 2999 scores"):
        oxteam.load(folder, overrides="dataset.on_bad_row=skip").predict(bad)


def test_a_key_for_files_is_refused(folder, clicks):
    with pytest.raises(oxteam.ConfigError, match="dataset.pipe_command: is for files"):
        oxteam.load(folder, overrides="dataset.pipe_command=cat").predict(clicks)


def test_a_column_unlike_the_trainings_is_reported(folder, clicks, caplog):
    shouted = pl.DataFrame(clicks).with_columns(pl.col("item").str.to_uppercase())
    with caplog.at_level(logging.WARNING, "oxteam"):
        oxteam.load(folder).predict(shouted)
    assert "`item`" in caplog.text
    with pytest.raises(oxteam.DataError, match="`item`"):
        oxteam.load(folder, strict=True).predict(shouted)


def test_ctrl_c_ends_the_scoring_of_a_pipe_that_stays_silent(folder):
    os.mkfifo("pipe")
    model, has_ended = oxteam.load(folder), threading.Event()

    def interrupt():
        with open("pipe", "wb"):  # This waits for the reader.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            has_ended.wait(DEADLINE)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        model.predict("pipe")
    has_ended.set()
    assert "cancelled" in raised.value.__notes__[0]


def test_threads_share_a_model(folder, clicks):
    model = oxteam.load(folder)
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda at: model.predict(clicks[at : at + 192]), range(0, 3000, 192))
    scores = np.concatenate([it["pred"] for it in parts])
    np.testing.assert_array_equal(scores, model.predict(clicks)["pred"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_must_load_its_own_model(folder, clicks):
    model = oxteam.load(folder)

    def in_the_child():
        with pytest.raises(oxteam.RunError, match="forked"):
            model.predict(clicks)
        assert len(oxteam.load(folder).predict(clicks)["pred"]) == len(clicks)

    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start()
    child.join(DEADLINE)
    assert child.exitcode == 0


def test_a_ranking_model_does_not_recommend(folder, clicks):
    with pytest.raises(oxteam.ConfigError, match="train a model for retrieval"):
        oxteam.load(folder).recommend(clicks)
    with pytest.raises(oxteam.ConfigError, match="for retrieval"):
        oxteam.load(folder, repeats=True)
    with pytest.raises(oxteam.ConfigError, match="did you mean"):
        oxteam.load(folder.parent)


def test_recommendations_are_those_of_the_command():
    log = make_log()
    pq.write_table(log, "log.parquet")
    config = oxteam.init(log, user="user", item="item", time="ts")
    oxteam.train(config, log, overrides="trainer.epochs=2")
    for flags, arguments in [([], {}), (["--repeats"], {"repeats": True})]:
        expected = printed("recommend", "out/model", "log.parquet", "--top", "3", *flags)
        found = oxteam.load("out/model", **arguments).recommend(pl.DataFrame(log), top=3)
        assert found.column_names == ["user", "item", "score"] and found.num_rows == 180
        assert [found[name].to_pylist() for name in ["user", "item"]] == [
            list(expected[n]) for n in [0, 1]
        ]
        np.testing.assert_array_equal(found["score"], expected[2].astype(np.float32))

    model = oxteam.load("out/model")
    users = model.predict(log)
    assert sorted(users["ins_id"]) == sorted(set(log["user"].to_pylist()))
    assert len(users["user_vector"]) == 60
    assert model.recommend(log[:0]).num_rows == 0
    with pytest.raises(oxteam.ConfigError, match="1 or more"):
        model.recommend(log, top=-1)


def test_the_events_of_a_log_are_scored_in_the_order_of_the_frame():
    log = make_log()
    oxteam.train(oxteam.init(log, model="din", user="user", item="item", time="ts"), log)
    model, order = oxteam.load("out/model"), np.random.default_rng(0).permutation(len(log))
    scores = model.predict(log)["pred"]
    assert scores.std() > 1e-3
    np.testing.assert_allclose(model.predict(log.take(order))["pred"], scores[order], atol=1e-6)
