"""Write Criteo-shaped synthetic click data with a planted signal, in every peer's format."""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from report import auc
from workloads import DENSE, SLOTS, VOCAB

Ints = NDArray[np.int64]
Reals = NDArray[np.float64]
Text = NDArray[np.uint8]  # One row per line; zero bytes are padding.

# Distinct values per categorical column of the Criteo Kaggle data set.
CARDINALITIES = np.array([
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
])  # fmt: skip
INTERACTING_SLOTS = [(5, 13), (16, 21), (22, 24), (8, 4), (19, 1), (0, 7)]
ZIPF_EXPONENT = 1.1
POSITIVE_RATE = 0.25
MILLION = 1_000_000
CHUNK_ROWS = 8192
# Numeric, because Paddle's QueueDataset can only read an ins_id as one more integer slot.
FIRST_INS_ID = 1_000_000_000


@dataclass(frozen=True)
class Rows:
    """Examples; dense values are in millionths, so text and arrays hold the same numbers."""

    ins_id: Ints
    label: Ints
    dense: Ints
    ids: Ints
    true_logit: Reals

    def take(self, start: int, stop: int) -> Rows:
        return Rows(*(column[start:stop] for column in vars(self).values()))


def draw_ids(rng: np.random.Generator, count: int, slot: int) -> Ints:
    """Draw power-law ranks for one slot and hash them into 1..VOCAB-1."""
    power = 1 - ZIPF_EXPONENT
    top = (CARDINALITIES[slot] + 1.0) ** power
    rank = ((1 + rng.random(count) * (top - 1)) ** (1 / power)).astype(np.uint64)
    key = (rank + np.uint64(slot << 32)) * np.uint64(0x9E3779B97F4A7C15)
    key = (key ^ (key >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    ids: Ints = (key >> np.uint64(32)).astype(np.int64) % (VOCAB - 1) + 1
    return ids


def draw_rows(count: int, seed: int) -> Rows:
    """Draw features, then labels from a first-order plus pairwise logistic model."""
    rng = np.random.default_rng(seed)
    id_weight = rng.normal(0, 0.22, VOCAB)
    id_factor = rng.normal(0, 0.42, (VOCAB, 4))
    dense_weight = rng.normal(0, 0.7, DENSE)

    ids = np.stack([draw_ids(rng, count, slot) for slot in range(SLOTS)], axis=1)
    dense = (rng.random((count, DENSE)) ** 3 * MILLION).astype(np.int64)
    logit = id_weight[ids].sum(axis=1) + dense @ dense_weight / MILLION
    for a, b in INTERACTING_SLOTS:
        logit += (id_factor[ids[:, a]] * id_factor[ids[:, b]]).sum(axis=1)
    noisy = logit + rng.logistic(size=count)
    label = (noisy > np.quantile(noisy, 1 - POSITIVE_RATE)).astype(np.int64)
    return Rows(FIRST_INS_ID + np.arange(count), label, dense, ids, logit)


def digits(values: Ints, width: int, *, leading_zeros: bool) -> Text:
    """Decimal digits of each value along a new last axis."""
    rest = values.astype(np.uint32)
    text = np.empty((*values.shape, width), np.uint8)
    for place in reversed(range(width)):
        shown = leading_zeros or place == width - 1 or rest > 0
        rest, digit = np.divmod(rest, np.uint32(10))
        text[..., place] = (digit + ord("0")) * shown
    return text


def join(count: int, parts: list[str | Text]) -> bytes:
    """Concatenate literals and per-row columns into `count` lines."""
    columns = [
        np.tile(np.frombuffer(p.encode(), np.uint8), (count, 1)) if isinstance(p, str) else p
        for p in [*parts, "\n"]
    ]
    return np.hstack(columns).tobytes().replace(b"\0", b"")


def format_rows(rows: Rows) -> tuple[bytes, bytes]:
    """The rows as MultiSlot text and as Vowpal Wabbit text."""
    ins_id = digits(rows.ins_id, 10, leading_zeros=True)
    label = digits(rows.label, 1, leading_zeros=True)
    dense = digits(rows.dense, 6, leading_zeros=True)
    ids = digits(rows.ids, 7, leading_zeros=False)
    sign = np.where(rows.label[:, None], 0, ord("-")).astype(np.uint8)

    slot: list[str | Text] = ["1 ", ins_id, " 1 ", label, f" {DENSE}"]
    vw: list[str | Text] = [sign, "1 '", ins_id, "|d"]
    for column in range(DENSE):
        slot += [" 0.", dense[:, column]]
        vw += [f" {column}:0.", dense[:, column]]
    vw.append(" |s")
    for column in range(SLOTS):
        slot += [" 1 ", ids[:, column]]
        vw += [" ", ids[:, column]]
    return join(len(ins_id), slot), join(len(ins_id), vw)


def write_split(out: Path, name: str, rows: Rows, files: int) -> None:
    """Write NAME/part-*, NAME.vw and NAME.npz, all with the rows in the same order."""
    (out / name).mkdir(parents=True)
    bounds = [len(rows.label) * part // files for part in range(files + 1)]
    with (out / f"{name}.vw").open("wb") as vw_file:
        for part, (first, end) in enumerate(zip(bounds, bounds[1:])):
            with (out / name / f"part-{part:05d}").open("wb") as slot_file:
                for start in range(first, end, CHUNK_ROWS):
                    slot, vw = format_rows(rows.take(start, min(start + CHUNK_ROWS, end)))
                    slot_file.write(slot)
                    vw_file.write(vw)
    np.savez(
        out / f"{name}.npz",
        label=rows.label.astype(np.float32),
        dense=(rows.dense / MILLION).astype(np.float32),
        ids=rows.ids.astype(np.int32),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR", help="a new or empty directory")
    parser.add_argument("--rows", type=int, default=MILLION, help="training rows")
    parser.add_argument("--test-rows", type=int, default=100_000)
    parser.add_argument("--files", type=int, default=8, help="MultiSlot files per split")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not 1 <= args.files <= min(args.rows, args.test_rows):
        parser.error("--files must be between 1 and the number of rows in each split")
    if args.out.exists() and any(args.out.iterdir()):
        parser.error(f"{args.out} is not empty")

    total = args.rows + args.test_rows
    rows = draw_rows(total, args.seed)
    train, test = rows.take(0, args.rows), rows.take(args.rows, total)
    write_split(args.out, "train", train, args.files)
    write_split(args.out, "test", test, args.files)
    summary = {
        "oracle_auc": round(auc(test.label, test.true_logit), 4),
        "positive_rate": round(float(train.label.mean()), 4),
        "distinct_train_ids": int(np.count_nonzero(np.bincount(train.ids.ravel()))),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
