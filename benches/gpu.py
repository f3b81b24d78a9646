"""Time `dnn-400` at batch 8,192 on one GPU, beside eager PyTorch on the same card.

It needs the oxteam binary, and a Python with PyTorch and NumPy; no Rust and no network.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from run import BINARY, ROOT, Sample, median

BATCH = 8192
PEERS = ROOT / "benches/peers"


def output_of(command: list[object]) -> Any:
    """The JSON that a command prints last."""
    words = [str(word) for word in command]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(words, env=environment, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise SystemExit(f"exit status {done.returncode} from: {' '.join(words)}")
    return json.loads(done.stdout.splitlines()[-1])


def run_oxteam(args: argparse.Namespace, tf32: bool, in_memory: bool) -> Sample:
    """The first epoch loads cuBLAS and the data, so a run of just that one is subtracted."""

    def train(epochs: int, evaluate: bool) -> Any:
        settings = {
            "dataset.files": [str(args.data / "train")],
            "dataset.batch_size": BATCH,
            "dataset.readers": args.readers,
            "dataset.in_memory": in_memory,
            "eval.files": [str(args.data / "test")] * evaluate,
            "trainer.device": args.device,
            "trainer.tf32": tf32,
            "trainer.epochs": epochs,
        }
        sets = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        config = ROOT / "configs/bench-dnn-400.toml"
        return output_of([args.binary, "train", config, "--json", "--quiet", *sets])

    first, whole = train(1, evaluate=True), train(1 + args.epochs, evaluate=False)
    rate = (whole["rows_used"] - first["rows_used"]) / (whole["seconds"] - first["seconds"])
    return Sample(rate, 0, first["eval"]["auc"])


def run_torch(args: argparse.Namespace, tf32: bool, gradient: str) -> Sample:
    options = ["--device", args.device, "--batch", BATCH, "--epochs", args.epochs]
    options += ["--gradient", gradient] + ["--tf32"] * tf32
    line = output_of([sys.executable, PEERS / "torch_gpu_peer.py", args.data, *options])
    return Sample(line["examples_per_s"], 0, line["test_auc"])


def print_table(results: dict[tuple[bool, str], list[Sample]]) -> None:
    medians = {key: median(samples) for key, samples in results.items()}
    print("| Precision | Trainer | Rows/s | Times PyTorch's best | Test AUC, first epoch |")
    print("|---|---|--:|--:|--:|")
    for (tf32, trainer), sample in medians.items():
        rivals = [s for key, s in medians.items() if key[0] == tf32 and "PyTorch" in key[1]]
        ratio = sample.rows_per_s / max(rival.rows_per_s for rival in rivals)
        cells = [trainer, f"{sample.rows_per_s:,.0f}", f"{ratio:.2f}x", f"{sample.auc:.4f}"]
        print("| " + " | ".join(["TF32" if tf32 else "FP32", *cells]) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="generated if it is missing")
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--device", default="cuda:0", help="`cpu` tries this script without a GPU")
    parser.add_argument("--readers", type=int, default=min(12, len(os.sched_getaffinity(0))))
    parser.add_argument("--rows", type=int, default=1_000_000, help="if the data is generated")
    parser.add_argument("--epochs", type=int, default=20, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.binary = args.binary.resolve()
    if not args.binary.is_file() or min(args.epochs, args.rounds) < 1:
        parser.error("--binary must name the oxteam binary, and the counts must be 1 or more")
    if not (args.data / "train.npz").exists():
        output_of([sys.executable, PEERS / "make_data.py", args.data, "--rows", args.rows])

    results: dict[tuple[bool, str], list[Sample]] = defaultdict(list)
    for round_ in range(args.rounds):
        for tf32 in (False, True):
            print(f"round {round_ + 1}, TF32 {tf32}", file=sys.stderr)
            for name, in_memory in (("in memory", True), ("from text", False)):
                results[tf32, f"oxteam, {name}"].append(run_oxteam(args, tf32, in_memory))
            for gradient in ("sparse", "dense"):
                sample = run_torch(args, tf32, gradient)
                results[tf32, f"PyTorch, {gradient} table gradient"].append(sample)
    print_table(results)


if __name__ == "__main__":
    main()
