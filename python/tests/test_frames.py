"""A frame gives the model of its Parquet file, whichever library and types it has."""

import datetime
import decimal
import itertools
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import oxteam
from support import command, make_clicks, make_config, make_log, weights_from


def cast(table, **types):
    return table.cast(pa.schema([(it.name, types.get(it.name, it.type)) for it in table.schema]))


def in_chunks(table, rows):
    return pa.Table.from_batches(table.to_batches(max_chunksize=rows))


def with_own_dictionaries(table):
    batches = table.to_batches(max_chunksize=100)
    encoded = [it.set_column(2, "item", it["item"].dictionary_encode()) for it in batches]
    return pa.Table.from_batches(encoded)


def with_dictionary(table, unused=0, null_encoding="mask"):
    item = table["item"].combine_chunks().dictionary_encode(null_encoding)
    entries = pa.concat_arrays([item.dictionary, pa.array(map(str, range(unused)), pa.string())])
    return table.set_column(2, "item", pa.DictionaryArray.from_arrays(item.indices, entries))


def from_duckdb_over_pandas(table):
    return duckdb.connect().from_df(table.to_pandas(types_mapper=pd.ArrowDtype))


FRAMES = {
    "pyarrow": lambda it: it,
    "record batch": lambda it: it.to_batches()[0],
    "stream": lambda it: it.to_reader(max_chunksize=500),
    "chunks of one row": lambda it: in_chunks(it, 1),
    "empty chunks": lambda it: pa.concat_tables([it[:0], it[:77], it[:0], it[77:]]),
    "slice": lambda it: pa.concat_tables([it[5:18], it, it[:9]]).combine_chunks()[13:-9],
    "large": lambda it: cast(it, item=pa.large_string(), tags=pa.large_list(pa.large_string())),
    "views": lambda it: cast(it, item=pa.string_view(), id=pa.string_view()),
    "bytes and narrow": lambda it: cast(it, item=pa.binary(), shop=pa.uint8(), click=pa.bool_()),
    "shared dictionary": lambda it: in_chunks(with_dictionary(it), 50),
    "huge dictionary": lambda it: in_chunks(with_dictionary(it, unused=10_000), 50),
    "null in a dictionary": lambda it: with_dictionary(it, null_encoding="encode"),
    "own dictionaries": with_own_dictionaries,
    "other columns": lambda it: it.add_column(0, "odd", pa.nulls(len(it))).select(range(7, -1, -1)),
    # `shop` becomes floats with NaN here.
    "pandas": lambda it: it.to_pandas(),
    "pandas objects": lambda it: it.to_pandas().astype({"item": object}),
    "pandas categories": lambda it: it.to_pandas().astype({"item": "category", "shop": "category"}),
    "pandas nullable": lambda it: it.to_pandas().astype({"shop": "Int32", "price": "Float64"}),
    "pandas named index": lambda it: it.to_pandas().set_index("id"),
    "pandas filtered": lambda it: pd.concat([it.to_pandas()] * 2).iloc[len(it) :],
    "polars": pl.DataFrame,
    "polars categories": lambda it: pl.DataFrame(it).cast({"item": pl.Categorical}),
    "polars nulls": lambda it: pl.DataFrame(it).with_columns(odd=None),
    "polars slice": lambda it: pl.concat([pl.DataFrame(it)] * 2, rechunk=True)[len(it) :],
    "duckdb": lambda it: duckdb.connect().from_arrow(it),
    "duckdb over pandas": from_duckdb_over_pandas,
}


@pytest.fixture(scope="module")
def of_parquet(clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    pq.write_table(clicks, folder / "clicks.parquet")
    return weights_from(folder / "clicks.parquet", make_config(folder / "out"))


@pytest.mark.parametrize("kind", FRAMES)
def test_each_kind_of_frame_gives_the_model_of_the_parquet_file(kind, clicks, of_parquet):
    assert weights_from(FRAMES[kind](clicks)) == of_parquet


def test_other_rows_give_another_model(clicks, of_parquet):
    assert weights_from(clicks[1:]) != of_parquet


SETTINGS = {
    "shuffle": ["dataset.shuffle=local", "dataset.shuffle_buffer=700"],
    "in memory": ["dataset.shuffle=local", "dataset.in_memory=true"],
    "holdout": ["eval.holdout=0.2", "eval.patience=1"],
    "holdout by a column": ["eval.holdout=0.2", "eval.by=id"],
    "hogwild": ["trainer={output='out'}", "dataset.readers=1"],
    "downpour": ["trainer={output='out',worker='downpour'}", "dataset.readers=1"],
    "join": [
        "dataset.joins=[{files=['shops.csv'],on='shop'}]",
        "dataset.slots.tags={name='town',type='category'}",
    ],
}


@pytest.mark.parametrize("name", SETTINGS)
def test_frames_work_with_each_feature(name, clicks):
    pq.write_table(clicks, "clicks.parquet", row_group_size=1000)
    pyarrow.csv.write_csv(pa.table({"shop": range(9), "town": list("abcabcabc")}), "shops.csv")
    config, overrides = make_config(), SETTINGS[name]
    expected = weights_from("clicks.parquet", config, overrides=overrides)
    assert weights_from(in_chunks(clicks, 333), config, overrides=overrides) == expected


@pytest.mark.parametrize("model", ["sasrec", "din"])
def test_a_log_gives_the_model_of_its_file(model):
    log = make_log()
    pq.write_table(log, "log.parquet")
    config = oxteam.init(log, model=model, user="user", item="item", time="ts")
    config["trainer"] |= {"worker": "sync", "batches_per_step": 2, "epochs": 2}
    assert weights_from(log, config) == weights_from("log.parquet", config)
    config["eval"] = None
    pq.write_table(log[-24:], "later.parquet")
    pq.write_table(log[:-24], "log.parquet")
    expected = oxteam.train(config, "log.parquet", eval_data="later.parquet", overwrite=True)
    found = oxteam.train(config, log[:-24], eval_data=log[-24:], overwrite=True)
    assert found["eval"] == expected["eval"] and found["eval"]["rows"] > 0


def test_every_type_is_read_as_from_parquet():
    def repeated(values, kind=None):
        return pa.array(values * 20, kind)

    when = datetime.datetime(2024, 2, 29, 13, 5, 1)
    uuids = repeated([uuid.UUID(int=7).bytes, None, uuid.UUID(int=9).bytes], pa.binary(16))
    columns = {
        "u64": repeated([2**64 - 1, None, 0], pa.uint64()),
        "negative": repeated([-5, 3, 4], pa.int8()),
        "single": repeated([1.0, float("nan"), 2.5], pa.float32()),
        "decimal": repeated([decimal.Decimal("1.50"), None, decimal.Decimal("-2.00")]),
        "day": repeated([when.date(), None, datetime.date(1960, 1, 1)]),
        "zoned": repeated([when, None, when], pa.timestamp("ms", "Asia/Tokyo")),
        "time": repeated([when.time(), None, datetime.time(0)]),
        "uuid": pa.ExtensionArray.from_storage(pa.uuid(), uuids),
        "odd_texts": repeated([" a ", "", "3.0"]),
        "codes": repeated([10, None, 30]).dictionary_encode(),
        "fixed": repeated([[1, 2], [3, None], [5, 6]], pa.list_(pa.int32(), 2)),
        "nested": repeated([[["a"], None, ["b", "c"]], None, []]),
        "struct.x": repeated([{"x": [1], "y": 0}, None, {"x": None, "y": 1}]),
        "map.value": repeated([{"a": "x"}, None, {}], pa.map_(pa.string(), pa.string())),
        # A null list that covers items.
        "masked": pa.ListArray.from_arrays(
            range(0, 121, 2), pa.array(range(120)), mask=pa.array([False, True, False] * 20)
        ),
    }
    table = pa.table({name.split(".")[0]: column for name, column in columns.items()})[4:]
    pq.write_table(table, "types.parquet")
    for spelling, shuffle in itertools.product(["exact", "canonical"], ["none", "local"]):
        slots = [{"name": it, "type": "category", "spelling": spelling} for it in columns]
        dataset = {"format": "parquet", "slots": slots, "batch_size": 25}
        dataset["shuffle"] = shuffle
        for path, data in [("file", "types.parquet"), ("frame", table)]:
            dump = {"fields": list(columns), "path": path, "ordered": True}
            oxteam.infer({"dataset": dataset, "dump": dump}, data)
        found = oxteam.read_dump("frame")
        assert found.num_rows == 56 and found == oxteam.read_dump("file")


def test_init_says_the_same_of_a_frame_and_its_file(clicks):
    pq.write_table(clicks, "clicks.parquet")
    expected = oxteam.init("clicks.parquet", label="click")
    assert expected["dataset"].pop("files")[0].endswith("clicks.parquet")
    assert oxteam.init(pl.DataFrame(clicks), label="click") == expected


def test_init_does_not_have_a_large_frame_copied(caplog):
    caplog.set_level("INFO", "oxteam")
    large = make_clicks(100_001)
    assert oxteam.init(large[1:], label="click")["dataset"]["in_memory"]
    assert "is not copied" not in caplog.text
    assert "in_memory" not in oxteam.init(large, label="click")["dataset"]
    assert "is not copied" in caplog.text


def test_compare_says_why_it_cannot_test_runs_on_frames(clicks):
    pq.write_table(clicks, "clicks.parquet")
    oxteam.train(make_config("held-out") | {"eval": {"holdout": 0.2}}, clicks)
    on_files = make_config("given", files=["clicks.parquet"])
    oxteam.train(on_files, eval_data=clicks)
    for run in ["held-out", "given"]:
        compared = command("compare", run, run)
        assert compared.returncode == 0 and "on a data frame" in compared.stdout


def test_an_unnamed_index_of_pandas_is_not_learnt_from(clicks):
    frame = clicks.to_pandas().sample(frac=1, random_state=0)
    slots = oxteam.init(frame, label="click")["dataset"]["slots"]
    assert [it["type"] for it in slots if "index" in it["name"]] == ["skip"]


def test_a_frame_goes_with_a_config_for_csv_and_its_files(clicks):
    plain = clicks.drop_columns("tags")
    pyarrow.csv.write_csv(plain, "clicks.csv")
    config = make_config(format="csv", files=["clicks.csv"])
    del config["dataset"]["slots"][4]
    config["eval"] = {"files": ["clicks.csv"]}
    expected = weights_from(None, config)
    assert weights_from(plain, config) == expected
    assert weights_from(None, config, eval_data=plain) == expected


def test_a_config_for_frames_needs_no_format(clicks, of_parquet):
    assert weights_from(clicks, make_config(format=None)) == of_parquet


def test_the_frame_is_let_go_after_a_run():
    before = pa.total_allocated_bytes()
    weights_from(make_clicks(500))
    assert pa.total_allocated_bytes() == before


def test_a_bad_row_is_named_by_its_number(clicks):
    labels = clicks["click"].to_numpy().copy()
    labels[1234] = 7
    bad = in_chunks(clicks.set_column(1, "click", pa.array(labels)), 100)
    with pytest.raises(oxteam.DataError, match=r"<data>, row 1235: .*click"):
        oxteam.train(make_config(), bad)
    with pytest.raises(oxteam.DataError, match=r"<eval_data>, row 1235: "):
        oxteam.train(make_config("other"), clicks, eval_data=bad)
    report = oxteam.train(make_config("skips", on_bad_row="skip"), bad)
    assert report["rows_skipped"] == 2
    priceless = pa.table(clicks[:1].to_pydict() | {"price": [float("inf")]})
    with pytest.raises(oxteam.DataError, match="row 1: .*drop it from the frame"):
        oxteam.load("skips/model").predict(priceless)
    with open("skips/rejects.tsv") as rejects:
        assert "<data>\t1235\t" in rejects.read()


@pytest.mark.parametrize(
    "keys",
    [{"cache": "cache"}, {"pipe_command": "cat"}, {"format": "csv", "ins_id": True}],
    ids=lambda it: list(it)[-1],
)
def test_keys_for_files_are_refused(keys, clicks):
    with pytest.raises(oxteam.ConfigError, match=f"dataset.{list(keys)[-1]}: .*data frame"):
        oxteam.train(make_config(**keys), clicks)


def test_a_config_for_libsvm_is_refused(clicks):
    slots = [{"name": "click", "type": "label"}, {"name": "shop", "type": "id"}]
    with pytest.raises(oxteam.ConfigError, match="a data frame names its columns"):
        oxteam.train(make_config(format="libsvm", slots=slots, ins_id=False), clicks)


def test_a_missing_column_gets_a_suggestion(clicks):
    with pytest.raises(oxteam.DataError, match="the data frame has no column `price`.*prize"):
        oxteam.train(make_config(), clicks.rename_columns({"price": "prize"}))


def test_a_type_that_is_not_read_names_its_column(clicks):
    spans = pa.array([pa.MonthDayNano([1, 2, 3])] * len(clicks))
    with pytest.raises(oxteam.DataError, match="column `shop`: the type .* is not read; cast it"):
        oxteam.train(make_config(), clicks.set_column(3, "shop", spans))


def test_an_index_outside_its_dictionary_is_an_error(clicks):
    wild = pa.DictionaryArray.from_arrays(np.full(len(clicks), 5), ["a"], safe=False)
    with pytest.raises(oxteam.DataError, match="column `item`: an index lies outside"):
        oxteam.train(make_config(), clicks.set_column(2, "item", wild))


def test_a_stream_that_has_been_read_is_an_error(clicks):
    stream = clicks.to_reader()
    config = oxteam.init(stream, label="click")
    with pytest.raises(oxteam.DataError, match="has no rows.*only once"):
        oxteam.train(config, stream)
    with pytest.raises(oxteam.DataError, match="has no rows"):
        oxteam.init(clicks[:0], label="click")
    with pytest.raises(oxteam.DataError, match="has no rows"):
        oxteam.init(pd.DataFrame(), label="click")


def test_a_stream_that_fails_is_an_error(clicks):
    def batches():
        yield from clicks.to_batches()
        raise OSError("the database has gone")

    with pytest.raises(oxteam.DataError, match="the database has gone"):
        oxteam.train(make_config(), pa.RecordBatchReader.from_batches(clicks.schema, batches()))


def test_what_is_no_frame_is_refused(clicks):
    for other in [np.zeros((3, 2)), {"click": [1]}, [1, 2], b"clicks.csv"]:
        with pytest.raises(TypeError, match="expected a data frame"):
            oxteam.train(make_config(), other)
    with pytest.raises(oxteam.DataError, match="no frame of columns"):
        oxteam.train(make_config(), pl.Series([1, 2]))
    with pytest.raises(oxteam.DataError, match="mixed"):
        oxteam.train(make_config(), pd.DataFrame({"mixed": [1, "a"]}))
    with pytest.raises(TypeError, match="a side table is given by its path"):
        oxteam.init(clicks, label="click", join=clicks.to_pandas())
    with pytest.raises(oxteam.ConfigError, match="give it as `data`"):
        oxteam.train(make_config(files=clicks.to_pandas()))


def test_a_column_that_is_named_by_a_number_goes_by_its_name(caplog):
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(500, 4)))
    slots = oxteam.init(frame, label="3", types={"2": "skip"})["dataset"]["slots"]
    kinds = {slot["name"]: slot["type"] for slot in slots}
    assert kinds["3"] == "label" and kinds.get("2", "skip") == "skip" and kinds["1"] != "skip"
    frame.to_parquet("rows.parquet")
    oxteam.init("rows.parquet", label="3")
    assert "for the column named `3`, give 4" in caplog.text


@pytest.mark.parametrize("kind", ["str", "category"])
def test_a_model_of_csv_scores_its_frame_alike_despite_blanks(kind):
    ads = [f"a{n % 7}{' ' * (n % 5 == 0)}" for n in range(700)]
    frame = pd.DataFrame({"ad": ads, "click": np.arange(700) % 7 % 2}).astype({"ad": kind})
    frame.to_csv("rows.csv", index=False)
    oxteam.train(oxteam.init("rows.csv", label="click"))
    model = oxteam.load("out/model")
    scores = model.predict("rows.csv")["pred"]
    assert len(set(scores.round(6))) == 7 and (model.predict(frame)["pred"] == scores).all()


def test_a_named_range_of_pandas_is_a_column():
    frame = pd.DataFrame({"ad": np.arange(600) % 3, "click": np.arange(600) % 3 % 2})
    oxteam.train(oxteam.init(frame, label="click", types={"ad": "category"}), frame)
    model = oxteam.load("out/model")
    indexed = pd.DataFrame(index=pd.RangeIndex(3, name="ad"))
    assert (model.predict(indexed)["pred"] == model.predict(frame[:3])["pred"]).all()
    assert oxteam.category_id("ad", np.int64(2)) == oxteam.category_id("ad", "2")
