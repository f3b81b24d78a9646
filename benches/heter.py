"""Time a balanced pipeline of two stages with one thread each, beside one thread unsplit.

Each round runs every contender once, so that a busy minute slows all of them alike.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from ranks import LAUNCHERS
from run import ROOT, data_of, median, run_oxteam

Settings = dict[str, object]

# With so wide a third layer, the layers from there on take as long as all before.
ONE_THREAD: Settings = {"dataset.readers": 1, "model.layers.fc3.units": 720}
SPLIT: Settings = {
    f"model.layers.{layer}.device": "cpu:1" for layer in ("fc3", "logit", "pred", "loss")
} | {"trainer.worker": "heter"}
STEPS: Settings = {"trainer.batches_per_step": 16}
STALE: Settings = {"trainer.staleness": 3}
# Each pipeline is compared with the single thread that updates as often.
PAIRS: dict[str, tuple[Settings, Settings]] = {
    "16 batches per step": (STEPS | {"trainer.worker": "sync"}, STEPS),
    "staleness 3": ({"trainer.worker": "hogwild"}, STALE),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="the folder of setup.sh")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    data = data_of(args.work.resolve(), "dnn-400")
    if args.rounds < 1 or not (data / "train").is_dir():
        parser.error("run setup.sh on WORK_DIR first, and ask for one round or more")
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)

    ranks: Settings = {"trainer.stages": [{"ranks": [0]}, {"ranks": [1]}]}
    results = defaultdict(list)
    for round_ in range(args.rounds):
        print(f"round {round_ + 1}", file=sys.stderr)
        for updates, (whole, split) in PAIRS.items():
            results[updates, "One thread"].append(run_oxteam(data, "dnn-400", ONE_THREAD | whole))
            split = ONE_THREAD | SPLIT | split
            results[updates, "Two stages"].append(run_oxteam(data, "dnn-400", split))
            sample = run_oxteam(data, "dnn-400", split | ranks, [*LAUNCHERS["Open MPI"], "2"])
            results[updates, "Two stages on two ranks"].append(sample)
    print("| Updates | Trainer | Rows/s | Times one thread | Test AUC |\n|---|---|--:|--:|--:|")
    for (updates, name), samples in results.items():
        pairs = zip(samples, results[updates, "One thread"], strict=True)
        ratio = statistics.median(own.rows_per_s / alone.rows_per_s for own, alone in pairs)
        mid = median(samples)
        rate = f"{round(mid.rows_per_s, -2):,.0f}"
        print(f"| {updates} | {name} | {rate} | {ratio:.2f} | {mid.auc:.4f} |")


if __name__ == "__main__":
    main()
