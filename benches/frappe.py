"""Time the Frappe recipe to a validation AUC beside FuxiCTR, which must be installed."""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from run import BINARY, ROOT

# FuxiCTR's published DNN scores about this on the validation rows, and then 0.983 on the test's.
TARGET = 0.9845
RECIPE = ROOT / "configs/recipes/frappe.toml"


def run_oxteam(binary: Path, data: Path, seed: int) -> dict[str, Any]:
    """As the peer prints it. The clock starts before the process does."""
    with tempfile.TemporaryDirectory() as output:

        def run(command: str, held_out: str) -> Any:
            sets = {"dataset.files": data / ("train.csv" if command == "train" else held_out)}
            keys = sets | {"eval.files": data / held_out, "trainer.output": output}
            words = [str(binary), command, str(RECIPE), "--json", "--quiet"]
            flags = [f"--set={key}={value}" for key, value in keys.items()]
            return json.loads(
                subprocess.check_output([*words, *flags, f"--set=trainer.seed={seed}"])
            )

        started = time.time()
        run("train", "valid.csv")
        lines = map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())
        scores = [
            (it["time"] - started, it["metrics"]["auc"]) for it in lines if it["over"] == "eval"
        ]
        return {"validations": scores, "test_auc": run("infer", "test.csv")["eval"]["auc"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of train.csv, valid.csv and test.csv")
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    peer = [sys.executable, str(ROOT / "benches/peers/fuxictr_peer.py"), str(args.data)]
    print(f"| Trainer | Seed | Seconds to {TARGET} | Seconds in all | Validation AUC | Test AUC |")
    print("|---|--:|--:|--:|--:|--:|")
    for seed in range(args.seeds):
        ours = run_oxteam(args.binary, args.data, seed)
        theirs = json.loads(subprocess.check_output([*peer, f"--seed={seed}"]).splitlines()[-1])
        for name, result in (("oxteam", ours), ("FuxiCTR", theirs)):
            scores = result["validations"]
            reached = next((seconds for seconds, auc in scores if auc >= TARGET), math.inf)
            aucs = f"{max(auc for _, auc in scores):.4f} | {result['test_auc']:.4f}"
            print(f"| {name} | {seed} | {reached:.1f} | {scores[-1][0]:.1f} | {aucs} |", flush=True)


if __name__ == "__main__":
    main()
