"""Trains click-through-rate and recommender models from data frames and files.

    config = oxteam.init(frame, label="click")
    report = oxteam.train(config, data=frame)
    scores = oxteam.load("out/model").predict(new_frame)["pred"]

Wherever a function takes rows, they are a data frame of pandas, Polars, PyArrow or DuckDB (or any
other object with `__arrow_c_stream__`), a path, or a list of paths. Log lines go to the logger
`oxteam`.
"""

from oxteam._dump import assert_dump_matches, read_dump, read_dump_params
from oxteam._errors import ConfigError, DataError, Error, RunError
from oxteam._init import init
from oxteam._model import Model, category_id, load
from oxteam._native import __version__
from oxteam._train import infer, train

__all__ = [
    "ConfigError",
    "DataError",
    "Error",
    "Model",
    "RunError",
    "__version__",
    "assert_dump_matches",
    "category_id",
    "infer",
    "init",
    "load",
    "read_dump",
    "read_dump_params",
    "train",
]
