"""Train from a data frame beside training from its Parquet file, and print one table.

Each run is a new process. Each round has every run once, so that a busy minute slows all alike.
"""

from __future__ import annotations

import argparse
import gc
import json
import re
import statistics
import subprocess
import sys
import time
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import oxteam

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Case:
    """One line of the table."""

    title: str
    file: str
    slot_type: str
    library: str = "pyarrow"
    shuffle: str = "none"
    in_memory: bool = False


CASES = [
    Case("PyArrow, numbers as ids", "numbers", "id"),
    Case("PyArrow, numbers as categories", "numbers", "category"),
    Case("PyArrow, texts", "texts", "category"),
    Case("PyArrow, texts, shuffled", "texts", "category", shuffle="local"),
    Case("PyArrow, texts, shuffled `in_memory`", "texts", "category", "pyarrow", "local", True),
    Case("Polars, texts", "texts", "category", "polars"),
    Case("pandas, texts", "texts", "category", "pandas"),
    Case("pandas, categoricals", "texts", "category", "categoricals"),
]


def write_files(folder: Path, count: int) -> None:
    """Write the rows of the other benchmarks, with their ids as numbers and as texts."""
    sys.path.append(str(ROOT / "benches" / "peers"))
    from make_data import MILLION, draw_rows

    folder.mkdir(parents=True, exist_ok=True)
    rows = draw_rows(count, seed=1)
    dense = {f"I{n}": (it / MILLION).astype("f4") for n, it in enumerate(rows.dense.T, 1)}
    ids = {f"C{n}": pa.array(it.copy()) for n, it in enumerate(rows.ids.T, 1)}
    texts = {name: it.cast(pa.string()) for name, it in ids.items()}
    for name, sparse in [("numbers", ids), ("texts", texts)]:
        pq.write_table(pa.table({"label": rows.label} | dense | sparse), folder / f"{name}.parquet")


def read_frame(case: Case, path: Path) -> tuple[Any, int]:
    """The frame, and its size in bytes."""
    if case.library == "polars":
        import polars

        frame = polars.read_parquet(path)
        return frame, pa.table(frame).nbytes
    table = pq.read_table(path)
    if case.library == "pyarrow":
        return table, table.nbytes
    converted = table.to_pandas(strings_to_categorical=case.library == "categoricals")
    return converted, int(converted.memory_usage(deep=True).sum())


def resident_mb(key: str) -> float:
    found = re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1] if found else 0) * 1024 / 1e6


def measure(folder: Path, case: Case, from_frame: bool) -> dict[str, float]:
    config = tomllib.loads((ROOT / "configs" / "bench-dnn-small.toml").read_text())
    config["trainer"] = {"output": folder / "out", "worker": "sync", "batches_per_step": 2}
    config["eval"] = {"holdout": 0.05}
    config["dataset"] |= {"format": "parquet", "ins_id": False, "shuffle": case.shuffle}
    config["dataset"]["in_memory"] = case.in_memory
    config["dataset"]["slots"][1]["column"] = "I1"
    config["dataset"]["slots"][2]["type"] = case.slot_type
    path = folder / f"{case.file}.parquet"
    data, size = read_frame(case, path) if from_frame else (path, path.stat().st_size)

    gc.collect()
    pa.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
    before, started = resident_mb("VmRSS"), time.perf_counter()
    report = oxteam.train(config, data, overwrite=True, progress=False)
    seconds, peak = time.perf_counter() - started, resident_mb("VmHWM") - before
    return {"seconds": seconds, "peak": peak, "size": size / 1e6, "auc": report["eval"]["auc"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder = args.work / f"frames-{args.rows}"
    if args.one:
        print(json.dumps(measure(folder, CASES[int(args.one[0])], args.one[1] == "frame")))
        return
    if not (folder / "texts.parquet").exists():
        write_files(folder, args.rows)

    runs: dict[tuple[Case, str], list[dict[str, float]]] = defaultdict(list)
    for turn in range(args.rounds):
        for index, case in enumerate(CASES):
            for source in ["file", "frame"][:: -1 if turn % 2 else 1]:
                command = [sys.executable, *sys.argv, "--one", str(index), source]
                runs[case, source].append(json.loads(subprocess.check_output(command)))

    print(
        "| Frame | MB | Rows/s | Speed relative to the file "
        "| Added MB at the peak | The same for the file | AUC | The same for the file |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for case in CASES:
        pairs = zip(runs[case, "file"], runs[case, "frame"])
        ratio = statistics.median(file["seconds"] / frame["seconds"] for file, frame in pairs)
        file, frame = (
            {key: statistics.median(it[key] for it in each) for key in each[0]}
            for each in [runs[case, "file"], runs[case, "frame"]]
        )
        rate = round(args.rows / frame["seconds"], -3)
        print(
            f"| {case.title} | {frame['size']:.0f} | {rate:,.0f} "
            f"| {ratio:.2f} | {frame['peak']:.0f} | {file['peak']:.0f} "
            f"| {frame['auc']:.5f} | {file['auc']:.5f} |"
        )


if __name__ == "__main__":
    main()
