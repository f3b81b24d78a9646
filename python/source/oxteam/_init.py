"""Writing a config."""

import tomllib
from collections.abc import Mapping
from typing import Any

from oxteam import _native
from oxteam._arguments import Data, Joins, Names, to_data, to_joins, to_names


def init(
    data: Data,
    *,
    label: Names = (),
    positive: Names = (),
    types: Mapping[str, str] | None = None,
    join: Joins = (),
    model: str | None = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    time_format: str | None = None,
    decimal_comma: bool = False,
    overrides: Names = (),
) -> dict[str, Any]:
    """Looks at a sample of the rows, and returns a config that trains on them.

    The config is a dict with the sections and keys of the TOML that `oxteam init` prints.

    Args:
        data: A data frame, a path, or a list of paths.
        label: The column to predict, or several.
        positive: The texts of the label that mean 1.
        types: For some columns, one of "category", "count", "float", "weight" and "skip".
        join: The paths of side tables, or a dict of them by the column that holds their keys.
        model: A preset, such as "deepfm" or "sasrec".
        user: Makes the rows a log of events, and names the column that says whose each is.
        item: The log's column with the item.
        time: The log's column that orders events.
        time_format: The `strftime` pattern of that column, if it has texts that are not ISO 8601.
        decimal_comma: The files write numbers as `0,5`.
        overrides: Texts as `--set` takes them, such as "model.settings.dim=32".
    """
    flags = {
        "label": to_names(label),
        "positive": to_names(positive),
        "types": list(
            zip(to_names(list(types or {})), to_names((types or {}).values()), strict=True)
        ),
        "join": to_joins(join),
        "model": model,
        "user": user,
        "item": item,
        "time": time,
        "time_format": time_format,
        "decimal_comma": decimal_comma,
        "overrides": to_names(overrides),
    }
    return tomllib.loads(_native.init(to_data(data), flags))
