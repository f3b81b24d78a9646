"""Reading and comparing dumps."""

from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import oxteam
from support import make_config


def dump_of(rows, output="out", **keys):
    dump = {"fields": ["click", "pred", "tags"], "ordered": True, **keys}
    oxteam.train(make_config(output) | {"dump": dump}, rows)
    return Path(output, "dump")


def test_a_dump_becomes_columns_that_pandas_and_polars_take(clicks):
    dump = oxteam.read_dump(dump_of(clicks, converter="gzip", params=["deep.b"]))
    types = [pa.large_string(), pa.uint64(), pa.float32(), pa.large_list(pa.uint64())]
    assert (dump.column_names, dump.schema.types) == (["ins_id", "click", "pred", "tags"], types)
    assert list(dump.to_pandas()["ins_id"]) == clicks["id"].to_pylist()
    assert pl.DataFrame(dump)["click"].to_list() == clicks["click"].to_pylist()
    tags = [
        [oxteam.category_id("tags", it) for it in row or []] for row in clicks["tags"].to_pylist()
    ]
    assert dump["tags"].to_pylist() == tags

    params = oxteam.read_dump_params("out/dump").to_pylist()
    assert {(it["name"], len(it["values"])) for it in params} == {("deep.b", 1)}
    assert len({it["batch"] for it in params}) == len(params) > 1


def test_whole_numbers_before_the_first_fraction_become_floats():
    Path("dump").write_text("\tx:1:3\n\tx:1:0.5\n\tx:1:-2\n")
    np.testing.assert_array_equal(oxteam.read_dump("dump")["x"], np.float32([3, 0.5, -2]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\tx:1:3\n\ty:1:3\n", "dump:2: the line has the fields y, but earlier ones have x"),
        ("\tx:1:3\nrubbish\n", "dump:2: expected a dump's line"),
        ("(0,0,w)1,2\n", "only parameters"),
    ],
)
def test_lines_that_make_no_table_are_an_error(text, message):
    Path("dump").write_text(text)
    with pytest.raises(oxteam.Error, match=message):
        oxteam.read_dump("dump")


def test_an_empty_dump_has_no_rows():
    Path("dump").touch()
    assert oxteam.read_dump("dump").num_rows == 0


def test_a_dump_that_was_cut_short_is_an_error(clicks):
    part = dump_of(clicks) / "part-000-00000"
    part.write_text("".join(part.read_text().splitlines(keepends=True)[:10]))
    with pytest.raises(oxteam.DataError, match="has 10 lines, and had 3000"):
        oxteam.read_dump(part.parent)


def test_assert_dump_matches(clicks, monkeypatch):
    dump, other = dump_of(clicks), dump_of(clicks[::-1], "other")
    with pytest.raises(AssertionError, match="OXTEAM_BLESS=1"):
        oxteam.assert_dump_matches(dump, "baseline")
    with monkeypatch.context() as blessing:
        blessing.setenv("OXTEAM_BLESS", "1")
        oxteam.assert_dump_matches(dump, "baseline")
    oxteam.assert_dump_matches(dump, "baseline")
    with pytest.raises(AssertionError, match="differs from its baseline.*pred"):
        oxteam.assert_dump_matches(other, "baseline")
    oxteam.assert_dump_matches(other, "baseline", tolerance=1.0)
