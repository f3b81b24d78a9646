"""The extension module's columns as PyArrow's tables and NumPy's arrays.

Both libraries are imported on first use, which spares the `oxteam` command their start-up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oxteam import _native

if TYPE_CHECKING:
    import pyarrow
    from numpy.typing import NDArray


def to_table(columns: _native.Columns) -> pyarrow.Table:
    import pyarrow

    return pyarrow.RecordBatchReader.from_stream(columns).read_all()


def to_arrays(columns: _native.Columns) -> dict[str, NDArray[Any]]:
    import pyarrow

    def to_array(column: pyarrow.Array) -> NDArray[Any]:
        if pyarrow.types.is_fixed_size_list(column.type):
            return to_array(column.flatten()).reshape(len(column), column.type.list_size)
        array: NDArray[Any] = column.to_numpy(zero_copy_only=False, writable=True)
        return array

    batch = pyarrow.RecordBatchReader.from_stream(columns).read_next_batch()
    return {name: to_array(column) for name, column in zip(batch.schema.names, batch.columns)}
