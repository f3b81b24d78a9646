"""Turning the forms that an argument may take into the one that the extension module needs."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from oxteam import _native
from oxteam._errors import DataError


class ArrowStream(Protocol):
    """A data frame, by Arrow's PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Path: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = ArrowStream | Path | Sequence[Path]
Config: TypeAlias = Mapping[str, Any] | Path
Joins: TypeAlias = Path | Sequence[Path] | Mapping[str, Path]
Names: TypeAlias = str | Iterable[str]


def to_data(data: Data) -> _native.Data:
    # The type is asked, since a frame may answer for any name with a column or a query.
    if hasattr(type(data), "__arrow_c_stream__"):
        import pyarrow

        try:
            # Polars gives a column of nulls a buffer too many, which only PyArrow puts right.
            capsule = pyarrow.RecordBatchReader.from_stream(_with_index(data)).__arrow_c_stream__()
        except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
            # As when a column of pandas mixes numbers and texts.
            cause = "; ".join(map(str, error.args))
            raise DataError(
                f"the data is no frame of columns in Arrow's types: {cause}; give a whole frame "
                "and not one column or row, and cast or drop the columns of other types"
            ) from error
        return _native.Data.of_stream(capsule)
    files = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(files, list | tuple) and all(isinstance(it, str | os.PathLike) for it in files):
        return _native.Data.of_files(files)
    raise TypeError(
        f"expected a data frame, a path or a list of paths, but got {type(data).__name__}; "
        "pyarrow.table() makes a frame of a dict of arrays, and .collect() of a lazy query"
    )


def _with_index(frame: Any) -> Any:
    """PyArrow makes a column of every named index of pandas, except for a range."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        name = frame.index.name
        if isinstance(frame.index, pandas.RangeIndex) and name is not None and name not in frame:
            return frame.reset_index()
    return frame


def to_config(config: Config, overrides: Names) -> _native.Config:
    if isinstance(config, Mapping):
        return _native.Config.of_dict(config, to_names(overrides))
    return _native.Config.of_file(config, to_names(overrides))


def to_names(names: Names) -> list[str]:
    is_one = isinstance(names, str | Mapping) or not isinstance(names, Iterable)
    texts: list[Any] = [names] if is_one else list(names)
    if not all(isinstance(it, str) for it in texts):
        raise TypeError(f"expected a text or a list of texts, but got {names!r}")
    return texts


def to_joins(joins: Joins) -> list[tuple[str | None, Path]]:
    pairs: list[tuple[str | None, Any]]
    if isinstance(joins, Mapping):
        pairs = list(joins.items())
    else:
        pairs = [(None, it) for it in (joins if isinstance(joins, list | tuple) else [joins])]
    if not all(isinstance(path, str | os.PathLike) for _, path in pairs):
        raise TypeError("a side table is given by its path; write a frame to a Parquet file first")
    return pairs
