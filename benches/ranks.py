"""Time training on ranks and the collectives, and print their tables and a cost model.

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
OTHER_RANKS: dict[str, dict[str, object]] = {
    "2 ranks, Open MPI, bf16 wire": {"trainer.wire": "bf16"},
    "2 ranks, Open MPI, int8 wire": {"trainer.wire": "int8"},
    "2 ranks, Open MPI, downpour": {"trainer.worker": "downpour"},
    "4 ranks, Open MPI, downpour": {"trainer.worker": "downpour"},
}
HOGWILD = "Hogwild, 2 threads"
# The model's network: bytes a second in each direction, and seconds for a message and for a hop.
BANDWIDTH, PER_MESSAGE, LATENCY = 25e9 / 8, 1e-6, 5e-6
BATCH, HEADER_BYTES = 512, 56
# The milliseconds for which a rank pauses after each batch, so that four fit on two cores.
PAUSE = 6.0


def output_of(command: list[str]) -> subprocess.CompletedProcess[str]:
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True, text=True)


def run_ddp(work: Path) -> Sample:
    peer = [str(work / "torch/bin/python"), "benches/peers/torch_ddp_peer.py"]
    line = json.loads(output_of([*peer, str(work / "data"), "--workload=dnn-small"]).stdout)
    return Sample(line["examples_per_s"], line["peak_rss_mb"], line["test_auc"])


def print_training(work: Path, rounds: int) -> dict[str, float]:
    """Returns each trainer's rows/s."""
    data, results = work / "data", defaultdict(list)
    for round_ in range(rounds):
        print(f"round {round_ + 1}", file=sys.stderr)
        results[HOGWILD].append(run_oxteam(data, "dnn-small"))
        results["sync, 2 threads"].append(run_oxteam(data, "dnn-small", {"trainer.worker": "sync"}))
        for name, launcher in LAUNCHERS.items():
            sample = run_oxteam(data, "dnn-small", {"dataset.readers": 1}, [*launcher, "2"])
            results[f"2 ranks, {name}"].append(sample)
        for name, key in OTHER_RANKS.items():
            settings = {"dataset.readers": 1, **key}
            results[name].append(
                run_oxteam(data, "dnn-small", settings, [*LAUNCHERS["Open MPI"], name[0]])
            )
        results["1 thread"].append(run_oxteam(data, "dnn-small", {"dataset.readers": 1}))
        results["PyTorch DDP on gloo, 2 ranks"].append(run_ddp(work))
    print("| Trainer | Rows/s | Share of Hogwild's | Test AUC | Peak MB of a process |")
    print("|---|--:|--:|--:|--:|")
    for name, samples in results.items():
        mid = median(samples)
        pairs = zip(samples, results[HOGWILD], strict=True)
        share = statistics.median(own.rows_per_s / hogwild.rows_per_s for own, hogwild in pairs)
        rate = f"{round(mid.rows_per_s, -2):,.0f}"
        print(f"| {name} | {rate} | {share:.0%} | {mid.auc:.4f} | {mid.peak_mb:.0f} |")
    return {name: median(samples).rows_per_s for name, samples in results.items()}


def print_collectives() -> dict[int, float]:
    """Returns the seconds of an all-to-all over TCP, by its bytes."""
    over_tcp = {}
    binary = build_bench("collectives")
    commands = {"Threads": [binary]} | {k: [*v, "2", binary] for k, v in LAUNCHERS.items()}
    rows: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name, command in commands.items():
        for line in map(json.loads, output_of(command).stdout.splitlines()):
            size, seconds = line["bytes"], line["seconds"]
            if (name, line["call"]) == ("Open MPI on TCP", "alltoall_single"):
                over_tcp[size] = seconds
            # A send between threads hands over a pointer.
            has_rate = size >= 1 << 16 and (name, line["call"]) != ("Threads", "send")
            rate = f" ({size / seconds / 1e9:.1f} GB/s)" if has_rate else ""
            rows[line["call"], size].append(f"{seconds * 1e6:,.0f} µs{rate}")
    print("\n| Call | Bytes | " + " | ".join(commands) + " |\n|---|--:|" + "--:|" * len(commands))
    for (call, size), cells in rows.items():
        print(f"| `{call}` | {size:,} | " + " | ".join(cells) + " |")
    return over_tcp


def print_slow_rank(data: Path, batch_ms: float) -> None:
    """The second epoch's speed on four ranks, of which one takes four times as long for a batch."""
    binary, slow = build_bench("slow_rank"), 4 * (PAUSE + batch_ms) - batch_ms
    print("\n| Worker | Rows/s | With one slow rank | Share kept |\n|---|--:|--:|--:|")
    for worker in ("sync", "downpour"):
        keys = [f"dataset.files={data / 'train'}", "dataset.readers=1", "trainer.epochs=2"]
        job = [*LAUNCHERS["Open MPI"], "4", binary, "configs/bench-dnn-small.toml"]
        even, uneven = (
            float(
                output_of(
                    [*job, f"{PAUSE},{PAUSE},{last},{PAUSE}", f"trainer.worker={worker}", *keys]
                ).stdout
            )
            for last in (PAUSE, slow)
        )
        print(f"| `{worker}` | {even:,.0f} | {uneven:,.0f} | {uneven / even:.0%} |")


def measure_traffic(data: Path, ranks: int, batches: int, wire: str) -> tuple[float, float]:
    """The bytes and the messages that a rank sends in a step in which it has so many batches."""
    keys = [f"dataset.files={data / 'train'}", "dataset.readers=1", "trainer.debug=true"]
    keys += [f"trainer.batches_per_step={ranks * batches}", f"trainer.wire={wire}"]
    train = [
        str(BINARY),
        "train",
        "configs/bench-dnn-small.toml",
        *(f"--set={key}" for key in keys),
    ]
    profile = output_of([*LAUNCHERS["Open MPI"], str(ranks), *train]).stderr
    sent = re.findall(r"(\d+) bytes of [a-z ]+, in ([\d.]+) message", profile)
    size, messages = (batches * sum(float(kind[part]) for kind in sent) for part in (0, 1))
    return size, (ranks - 1) * round(messages / (ranks - 1))


def scale_traffic(of_four: tuple[float, float], ranks: int) -> tuple[float, float]:
    """What one of four ranks sends, on so many. A rank's own share of everything stays at home."""
    messages = of_four[1] / 3 * (ranks - 1)
    payload = (of_four[0] - HEADER_BYTES * of_four[1]) * 4 / 3
    return payload * (ranks - 1) / ranks + HEADER_BYTES * messages, messages


def print_model(data: Path, rates: dict[str, float], over_tcp: dict[int, float]) -> None:
    compute = 2 * BATCH / rates["2 ranks, Open MPI"]
    cases = [(1, "f32"), (16, "f32"), (16, "bf16"), (16, "int8")]
    of_four = {case: measure_traffic(data, 4, *case) for case in cases}
    print(f"\nA batch computes for {compute * 1e3:.2f} ms.")
    print("\n| Ranks | Workers per rank | Wire | KB sent per step | Messages | Efficiency |")
    print("|--:|--:|---|--:|--:|--:|")
    for ranks in (8, 64, 512):
        for workers, wire in cases:
            size, messages = scale_traffic(of_four[workers, wire], ranks)
            network = size / BANDWIDTH + messages * PER_MESSAGE + 4 * LATENCY
            traffic = f"{size / 1e3:,.0f} | {messages:,.0f}"
            efficiency = compute / (compute + network)
            print(f"| {ranks} | {workers} | {wire} | {traffic} | {efficiency:.0%} |")

    size, messages = measure_traffic(data, 8, 16, "int8")
    print(
        f"\nMeasured on 8 ranks with 16 batches each: {size / 1e3:,.0f} KB in {messages} messages."
    )
    # Half of an all-to-all's bytes leave the rank.
    bandwidth, hop = (1 << 19) / over_tcp[1 << 20], over_tcp[8]
    run: dict[str, object] = {"dataset.readers": 1, "trainer.batches_per_step": 32}
    shared, tcp = (
        statistics.median(
            run_oxteam(data, "dnn-small", run, [*LAUNCHERS[name], "2"]).rows_per_s for _ in range(3)
        )
        for name in ("Open MPI", "Open MPI on TCP")
    )
    step, network = (
        32 * BATCH / shared,
        measure_traffic(data, 2, 16, "f32")[0] / bandwidth + 4 * hop,
    )
    modelled = step / (step + network)
    print(f"Two ranks on TCP: {modelled:.0%} by the model, {tcp / shared:.0%} measured.")


def main() -> None:
    args = prepare(argparse.ArgumentParser(description=__doc__), rounds=5)
    data, rates = args.work / "data", print_training(args.work, args.rounds)
    print_slow_rank(data, 1e3 * BATCH / rates["1 thread"])
    print_model(data, rates, print_collectives())


if __name__ == "__main__":
    main()
