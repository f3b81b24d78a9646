"""Write the `dlrm-dcnv2` workload: the rows of make_data.py, with each id grown into a list."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from make_data import CHUNK_ROWS, MILLION, Ints, Rows, Text, digits, draw_rows, join
from workloads import DENSE, MULTI_HOT_SIZES, VOCAB

FILES = 8
TEST_ROWS = 32_768


def lists_of(ids: Ints) -> Ints:
    """Each slot's id, followed by others that depend only on it, for all slots side by side."""
    slot = np.repeat(np.arange(len(MULTI_HOT_SIZES)), MULTI_HOT_SIZES)
    place = np.concatenate([np.arange(size) for size in MULTI_HOT_SIZES])
    lists: Ints = (ids[:, slot] + place * (ids[:, slot] * 7919 + 104_729)) % VOCAB
    return lists


def format_rows(rows: Rows) -> bytes:
    ids = iter(digits(lists_of(rows.ids), 7, leading_zeros=False).swapaxes(0, 1))
    dense = digits(rows.dense, 6, leading_zeros=True)
    parts: list[str | Text] = ["1 ", digits(rows.ins_id, 10, leading_zeros=True)]
    parts += [" 1 ", digits(rows.label, 1, leading_zeros=True), f" {DENSE}"]
    for column in range(DENSE):
        parts += [" 0.", dense[:, column]]
    for size in MULTI_HOT_SIZES:
        parts.append(f" {size}")
        for _ in range(size):
            parts += [" ", next(ids)]
    return join(len(rows.label), parts)


def write_split(out: Path, name: str, rows: Rows) -> None:
    (out / name).mkdir(parents=True, exist_ok=True)
    bounds = [len(rows.label) * part // FILES for part in range(FILES + 1)]
    for part, (first, end) in enumerate(zip(bounds, bounds[1:])):
        with (out / name / f"part-{part:05d}").open("wb") as file:
            for start in range(first, end, CHUNK_ROWS):
                file.write(format_rows(rows.take(start, min(start + CHUNK_ROWS, end))))
    np.savez(
        out / f"{name}.npz",
        label=rows.label.astype(np.float32),
        dense=(rows.dense / MILLION).astype(np.float32),
        ids=lists_of(rows.ids).astype(np.int32),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--rows", type=int, default=262_144, help="training rows")
    args = parser.parse_args()
    rows = draw_rows(args.rows + TEST_ROWS, seed=1)
    write_split(args.out, "train", rows.take(0, args.rows))
    write_split(args.out, "test", rows.take(args.rows, args.rows + TEST_ROWS))


if __name__ == "__main__":
    main()
