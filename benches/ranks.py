"""Time the sync worker, ranks and collectives, and print their tables and a cost model.

Each round runs every contender once, so that a busy minute slows all of them alike.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from run import BINARY, ROOT, Sample, build_bench, median, prepare, run_oxteam

OPEN_MPI = (
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"
    " --mca oob_tcp_if_include lo --mca pml ob1 --mca btl_tcp_if_include lo --mca btl"
)
MPICH = "env UCX_TLS=self,sm mpirun.mpich -launcher fork -hosts 127.0.0.1 -iface lo"
LAUNCHERS = {
    "Open MPI": f"{OPEN_MPI} self,vader -n".split(),
    "MPICH": f"{MPICH} -n".split(),
    "Open MPI on TCP": f"{OPEN_MPI} self,tcp -n".split(),
}
HOGWILD = "Hogwild, 2 threads"
# The model's network: bytes a second in each direction, and seconds for a message and for a hop.
BANDWIDTH, PER_MESSAGE, LATENCY = 25e9 / 8, 1e-6, 5e-6


def output_of(command: list[str]) -> subprocess.CompletedProcess[str]:
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True, text=True)


def run_ddp(work: Path) -> Sample:
    peer = [str(work / "torch/bin/python"), "benches/peers/torch_ddp_peer.py"]
    line = json.loads(output_of([*peer, str(work / "data"), "--workload=dnn-small"]).stdout)
    return Sample(line["examples_per_s"], line["peak_rss_mb"], line["test_auc"])


def print_training(work: Path, rounds: int) -> float:
    """Returns the rows/s of two ranks."""
    data, results = work / "data", defaultdict(list)
    for round_ in range(rounds):
        print(f"round {round_ + 1}", file=sys.stderr)
        results[HOGWILD].append(run_oxteam(data, "dnn-small"))
        results["sync, 2 threads"].append(run_oxteam(data, "dnn-small", {"trainer.worker": "sync"}))
        for name, launcher in LAUNCHERS.items():
            sample = run_oxteam(data, "dnn-small", {"dataset.readers": 1}, [*launcher, "2"])
            results[f"2 ranks, {name}"].append(sample)
        results["PyTorch DDP on gloo, 2 ranks"].append(run_ddp(work))
    print("| Trainer | Rows/s | Share of Hogwild's | Test AUC | Peak MB of a process |")
    print("|---|--:|--:|--:|--:|")
    for name, samples in results.items():
        mid = median(samples)
        pairs = zip(samples, results[HOGWILD], strict=True)
        share = statistics.median(own.rows_per_s / hogwild.rows_per_s for own, hogwild in pairs)
        rate = f"{round(mid.rows_per_s, -2):,.0f}"
        print(f"| {name} | {rate} | {share:.0%} | {mid.auc:.4f} | {mid.peak_mb:.0f} |")
    return median(results["2 ranks, Open MPI"]).rows_per_s


def print_collectives() -> None:
    binary = build_bench("collectives")
    commands = {"Threads": [binary]} | {k: [*v, "2", binary] for k, v in LAUNCHERS.items()}
    rows: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name, command in commands.items():
        for line in map(json.loads, output_of(command).stdout.splitlines()):
            size, seconds = line["bytes"], line["seconds"]
            # A send between threads hands over a pointer.
            has_rate = size >= 1 << 16 and (name, line["call"]) != ("Threads", "send")
            rate = f" ({size / seconds / 1e9:.1f} GB/s)" if has_rate else ""
            rows[line["call"], size].append(f"{seconds * 1e6:,.0f} µs{rate}")
    print("\n| Call | Bytes | " + " | ".join(commands) + " |\n|---|--:|" + "--:|" * len(commands))
    for (call, size), cells in rows.items():
        print(f"| `{call}` | {size:,} | " + " | ".join(cells) + " |")


def print_model(data: Path, two_ranks_rate: float) -> None:
    """Scales the bytes that one of two ranks sends, whose own half of the tables stays at home."""
    files = f"--set=dataset.files={data / 'train'}"
    train = [
        str(BINARY),
        "train",
        "configs/bench-dnn-small.toml",
        files,
        "--set=trainer.debug=true",
    ]
    profile = output_of([*LAUNCHERS["Open MPI"], "2", *train, "--set=dataset.readers=1"]).stderr
    sent = {kind: int(size) for size, kind in re.findall(r"(\d+) bytes of ([a-z ]+),", profile)}
    print(f"\nBytes that each of two ranks sends per batch: {sent}")
    layers = sent.pop("layer gradients")
    tables, compute = 2 * sum(sent.values()), 2 * 512 / two_ranks_rate
    print("\n| Ranks | Workers per rank | KB sent per step | Messages | Efficiency |")
    print("|--:|--:|--:|--:|--:|")
    for ranks in (8, 64, 512):
        for workers in (1, 16):
            size = (workers * tables + 2 * layers) * (ranks - 1) / ranks
            messages = (3 * workers + 2) * (ranks - 1)
            network = size / BANDWIDTH + messages * PER_MESSAGE + 4 * LATENCY
            efficiency = compute / (compute + network)
            print(f"| {ranks} | {workers} | {size / 1e3:,.0f} | {messages:,} | {efficiency:.0%} |")


def main() -> None:
    args = prepare(argparse.ArgumentParser(description=__doc__), rounds=5)
    work = args.work
    rate = print_training(work, args.rounds)
    print_collectives()
    print_model(work / "data", rate)


if __name__ == "__main__":
    main()
