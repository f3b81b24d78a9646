"""Measure the processor time that the host spends on each batch of a GPU run, without a GPU.

The run is on the stand-in driver, which `tests/cuda/run.sh --build-only` builds. The stand-in's own
time is left out, and so a real driver's time is missing too.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from gpu_workloads import WORKLOADS, Workload
from run import BINARY, ROOT

STAND_IN = ROOT / "target/cuda-standin"
CORES = 16
CALLS = ("launches", "graph_launches", "uploads", "downloads", "device_copies")


def measure(workload: Workload, binary: Path, folder: Path) -> list[float]:
    """For each batch: the seconds of all threads, those of the stream's thread, and its calls."""
    settings = {"trainer.device": "cuda:0", "trainer.streams": 1, "dataset.readers": 2}
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | {
            "LD_LIBRARY_PATH": str(STAND_IN / "lib"),
            "PYTHONPATH": str(STAND_IN / "wheels"),
            "STANDIN_LOG": log.name,
            "STANDIN_MEMORY": str(80 << 30),
            "STANDIN_TIMES_HOST": "1",
        }
        # Readers work ahead, so only whole epochs give them a fair share.
        command = workload.train(binary, folder, settings | {"trainer.epochs": 3})
        words = [*map(str, command), "--quiet"]
        # The model learns nothing here, and warns of that.
        done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
        counts = json.load(log)
    batches = 3 * workload.rows // workload.batch
    times = [counts[f"{it}_nanoseconds"] / 1e9 for it in ("host", "stream")]
    calls = sum(counts[kind] for kind in CALLS) / batches
    return [*(seconds / (counts["graph_launches"] - 1) for seconds in times), calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="generated if it is missing")
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--rounds", type=int, default=1, help="each takes ten minutes")
    args = parser.parse_args()
    print(
        f"| Workload | Batch | Host, ms | Rows/s from {CORES} cores | Stream's thread, ms"
        " | Rows/s from one stream | Launches and copies |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for workload in WORKLOADS:
        folder = args.data.resolve() / f"{workload.name}-{workload.rows}"
        if not folder.exists():
            words = list(map(str, workload.generate(folder)))
            subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
        rounds = [measure(workload, args.binary, folder) for _ in range(args.rounds)]
        host, stream, calls = map(statistics.median, zip(*rounds))
        cells = [f"`{workload.name}`", f"{workload.batch:,}"]
        for seconds, cores in ((host, CORES), (stream, 1)):
            cells += [f"{1e3 * seconds:.2f}", f"{round(cores * workload.batch / seconds, -4):,.0f}"]
        print(f"| {' | '.join(cells)} | {calls:.0f} |", flush=True)


if __name__ == "__main__":
    main()
