"""Scoring with a saved model."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from oxteam import _native
from oxteam._arguments import Data, Joins, Names, Path, to_data, to_joins, to_names
from oxteam._results import to_arrays, to_table

if TYPE_CHECKING:
    import numpy as np
    import pyarrow
    from numpy.typing import NDArray


class Model:
    """A saved model in memory, which any number of threads can use. `load` makes one."""

    __module__ = "oxteam"

    def __init__(self, native: _native.Model) -> None:
        if not isinstance(native, _native.Model):
            raise TypeError("a Model is made by oxteam.load(path)")
        self._native = native

    def __repr__(self) -> str:
        return f"<oxteam.Model with the outputs {self.outputs} and the tables {self.tables}>"

    @property
    def outputs(self) -> list[str]:
        """The layers that `predict` gives."""
        return self._native.outputs()

    @property
    def tables(self) -> list[str]:
        """The names of the embedding tables that those layers need."""
        return self._native.tables()

    def predict(self, data: Data) -> dict[str, NDArray[Any]]:
        """Scores rows on all cores, and returns an array for each output.

        An array has the shape `(rows,)` or `(rows, width)`, in the order of the rows. For an
        output of variable length it holds an array for each row. The scores of files, and a
        retrieval model's vectors of users, come with an array `ins_id` if the model has one.
        """
        return to_arrays(self._native.predict(to_data(data)))

    def recommend(self, log: Data, top: int = 10) -> pyarrow.Table:
        """The `top` items for each user of a log of events, the best first.

        The columns are `user` and `item`, as texts, and `score`.
        """
        return to_table(self._native.recommend(to_data(log), max(top, 0)))

    def table(self, name: str) -> tuple[NDArray[np.uint64], NDArray[np.float32]]:
        """A table's ids in ascending order, and their vectors, of the shape `(ids, dim)`."""
        arrays = to_arrays(self._native.table(name))
        return arrays["id"], arrays["vector"]


def load(
    path: Path,
    *,
    outputs: Names = (),
    join: Joins = (),
    strict: bool = False,
    repeats: bool = False,
    approximate: int | None = None,
    disk: Path | None = None,
    memory_gb: float | None = None,
    overrides: Names = (),
) -> Model:
    """Loads a model folder, a checkpoint, or the current version of a published folder.

    Args:
        path: The folder, such as "out/model".
        outputs: The layers to give, in place of the model's own outputs.
        join: Newer files of its side tables, as for `init`.
        strict: Makes scoring fail, and not only warn, if a column is unlike the training's.
        repeats: Lets `recommend` give items that a user has already had.
        approximate: Makes `recommend` search only so many clusters of items, such as 64.
        disk: The folder for the cold rows of tables that were trained with a `disk`.
        memory_gb: The memory for each of those tables.
        overrides: Keys of `dataset` and `storage` as `--set` takes them.
    """
    flags = {
        "outputs": to_names(outputs),
        "join": to_joins(join),
        "strict": strict,
        "repeats": repeats,
        "approximate": approximate,
        "disk": disk,
        "memory_gb": memory_gb,
        "overrides": to_names(overrides),
    }
    return Model(_native.Model(path, flags))


def category_id(namespace: str, text: str | bytes | int) -> int:
    """The id that a category slot of this name or namespace gives a text or a whole number.

    A table with a fixed number of `rows` keeps it in the row `id % rows`.
    """
    if not isinstance(text, str | bytes):
        text = str(operator.index(text))
    return _native.category_id(namespace, text.encode() if isinstance(text, str) else text)
