"""Reading and comparing dumps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oxteam import _native
from oxteam._arguments import Path
from oxteam._results import to_table

if TYPE_CHECKING:
    import pyarrow


def read_dump(path: Path) -> pyarrow.Table:
    """Reads the rows of a finished dump, which is a folder or one of its files.

    The columns are `ins_id` and `content` if any row has one, and then the fields. A field is
    `uint64` if all its values are whole and not negative, and `float32` otherwise. It holds lists
    unless every row has exactly one value.
    """
    return to_table(_native.read_dump(path, False))


def read_dump_params(path: Path) -> pyarrow.Table:
    """Reads a dump's parameters, as the columns `batch`, `name` and `values`."""
    return to_table(_native.read_dump(path, True))


def assert_dump_matches(dump: Path, baseline: Path, tolerance: float = 0.0) -> None:
    """Raises `AssertionError` unless the dump holds the lines of `baseline`, in any order.

    Values may differ by `tolerance`. With `OXTEAM_BLESS=1` in the environment, the dump replaces
    the baseline instead.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    if (mismatch := _native.dump_mismatch(dump, baseline, tolerance)) is not None:
        raise AssertionError(mismatch)
