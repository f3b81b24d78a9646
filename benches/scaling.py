"""Time more threads, more rows, and traffic like production's, and print their tables."""

from __future__ import annotations

import argparse
import gzip
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from run import BINARY, ROOT, data_of, prepare, run_oxteam

SLOTS, FILES, ROWS_PER_FILE, IDS_PER_SLOT = 100, 4, 10_000, 20_000
TRAFFIC = """
[dataset]
files = ["traffic"]
readers = 2
interleave = 2
batch_size = 512
ins_id = true
slots = [{ name = "click", type = "label" }, { name = "S1..S100", type = "id" }]

[model]
preset = "dnn"

[dump]
fields = ["pred", "hidden2"]
"""


def write_traffic(folder: Path) -> None:
    """Each slot has 1 to 15 ids of the full range, drawn by a power law from its own."""
    rng = random.Random(1)
    known = [[str(rng.getrandbits(64)) for _ in range(IDS_PER_SLOT)] for _ in range(SLOTS)]

    def slot(ids: list[str]) -> str:
        ranks = [int(IDS_PER_SLOT ** rng.random()) - 1 for _ in range(rng.randint(1, 15))]
        return f"{len(ranks)} " + " ".join(ids[rank] for rank in ranks)

    folder.mkdir()
    for number in range(FILES):
        with gzip.open(folder / f"part-{number}.gz", "wt", compresslevel=1) as file:
            for row in range(ROWS_PER_FILE):
                click = int(rng.random() < 0.25)
                file.write(f"1 {number}-{row} 1 {click} {' '.join(map(slot, known))}\n")


def run_traffic(config: Path) -> float:
    with tempfile.TemporaryDirectory() as dump:
        command = [
            str(BINARY),
            "train",
            str(config),
            "--json",
            "--quiet",
            f"--set=dump.path={dump}",
        ]
        report = json.loads(subprocess.check_output(command))
    if report["dump_lines"] != FILES * ROWS_PER_FILE:
        raise SystemExit(f"rows are missing: {report}")
    return float(report["rows_per_s"])


def print_locks(work: Path, rounds: int) -> None:
    """A lock that is held for a hundredth of a step can serve a hundred workers at most."""
    print("\n| Workload | Step | The cursor | A table's stripe | A chunk of a layer |")
    print("|---|--:|--:|--:|--:|")
    for workload in ("lr", "dnn-small", "dnn-400"):
        command = [str(BINARY), "train", str(ROOT / f"configs/bench-{workload}.toml"), "--quiet"]
        command += [
            f"--set=dataset.files={data_of(work, workload)}/train",
            "--set=trainer.debug=true",
        ]
        runs = []
        for _ in range(rounds):
            profile = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            found = re.findall(
                r"^(?:total +\S+ +|locked per batch: .* for )([\d.]+)", profile, re.M
            )
            runs.append(list(map(float, found)))
        step, *held = map(statistics.median, zip(*runs, strict=True))
        cells = " | ".join(f"{time:.1f} µs ({step / time:,.0f})" for time in held)
        print(f"| `{workload}` | {step:,.0f} µs | {cells} |", flush=True)


def main() -> None:
    args = prepare(argparse.ArgumentParser(description=__doc__), rounds=3)
    work = args.work
    tenfold = work / "data-tenfold"
    if not (tenfold / "train").is_dir():
        (tenfold / "train").mkdir(parents=True)
        (tenfold / "test").symlink_to(work / "data/test")
        for part in (work / "data/train").iterdir():
            for copy in range(10):
                (tenfold / "train" / f"{copy}-{part.name}").hardlink_to(part)
    if not (work / "traffic").is_dir():
        write_traffic(work / "traffic")
    (work / "traffic.toml").write_text(TRAFFIC)

    print("| Workload | Two cores, beside one | Two workers, beside one |", end=" ")
    print("32 workers, beside two | Time for ten times the rows | Peak MB, and for ten times |")
    print("|---|--:|--:|--:|--:|--:|")
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    for workload in ("lr", "dnn-small"):
        rounds = []
        for _ in range(args.rounds):
            pinned, one, two, many = (
                run_oxteam(work / "data", workload, {"dataset.readers": count}, launcher)
                for count, launcher in [(1, one_core), (1, []), (2, []), (32, [])]
            )
            long, rate = run_oxteam(tenfold, workload), two.rows_per_s
            ratios = [rate / pinned.rows_per_s, rate / one.rows_per_s]
            ratios += [many.rows_per_s / rate, 10 * rate / long.rows_per_s]
            rounds.append([*ratios, two.peak_mb, long.peak_mb])
        *ratios, peak, long_peak = map(statistics.median, zip(*rounds, strict=True))
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| `{workload}` | {cells} | {peak:.0f}, {long_peak:.0f} |", flush=True)
    print_locks(work, args.rounds)
    rate = statistics.median(run_traffic(work / "traffic.toml") for _ in range(args.rounds))
    print(f"\nProduction-like traffic: {rate:,.0f} rows/s, about {8 * SLOTS * rate:,.0f} ids/s")


if __name__ == "__main__":
    main()
