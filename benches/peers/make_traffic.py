"""Write the `traffic` workload: rows like a click log's, with many slots of several ids each."""

from __future__ import annotations

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workloads import TRAFFIC_IDS_PER_SLOT, TRAFFIC_MAX_IDS, TRAFFIC_SLOTS

FILES = 4


def write_text(
    folder: Path,
    label: NDArray[np.int8],
    lengths: NDArray[np.int64],
    ids: NDArray[np.uint64],
) -> None:
    """MultiSlot rows: an ins_id, the label, then each slot's count and ids."""
    folder.mkdir(parents=True, exist_ok=True)
    starts = np.concatenate([[0], np.cumsum(lengths.sum(1))])
    for number, rows in enumerate(np.array_split(np.arange(len(label)), FILES)):
        with (folder / f"part-{number}").open("w") as file:
            for row in rows:
                counts = lengths[row].astype(np.uint64)
                before = np.cumsum(lengths[row]) - lengths[row]
                tokens = np.insert(ids[starts[row] : starts[row + 1]], before, counts)
                file.write(f"1 {row} 1 {label[row]} {' '.join(map(str, tokens.tolist()))}\n")


def compress(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for part in source.iterdir():
        (target / f"{part.name}.gz").write_bytes(gzip.compress(part.read_bytes(), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=40_960)
    parser.add_argument("--slots", type=int, default=TRAFFIC_SLOTS)
    parser.add_argument("--max-ids", type=int, default=TRAFFIC_MAX_IDS)
    parser.add_argument("--only-plain", action="store_true", help="write no gzip files")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    vocabulary = args.slots * TRAFFIC_IDS_PER_SLOT
    signs = rng.integers(0, 2**64, vocabulary, np.uint64)
    effects = rng.normal(0, 0.08, vocabulary)
    for split, rows in (("train", args.rows), ("test", 4096)):
        lengths = rng.integers(1, args.max_ids + 1, (rows, args.slots))
        slot = np.repeat(np.tile(np.arange(args.slots), rows), lengths.ravel())
        rank = (TRAFFIC_IDS_PER_SLOT ** rng.random(len(slot))).astype(np.int64) - 1
        index = slot * TRAFFIC_IDS_PER_SLOT + rank
        logit = np.add.reduceat(effects[index], np.cumsum(lengths.sum(1)) - lengths.sum(1))
        logit += rng.logistic(size=rows)
        label = (logit > np.quantile(logit, 0.75)).astype(np.int8)
        write_text(args.folder / f"{split}-plain", label, lengths, signs[index])
        if not args.only_plain:
            compress(args.folder / f"{split}-plain", args.folder / split)
            # PaddlePaddle's table takes row numbers.
            with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
                write_text(Path(scratch), label, lengths, index.astype(np.uint64))
                compress(Path(scratch), args.folder / f"{split}-indexed")
        np.savez(args.folder / split, label=label, lengths=lengths, index=index.astype(np.int32))


if __name__ == "__main__":
    main()
