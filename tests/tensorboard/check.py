"""Train, and check that TensorBoard's own reader finds what metrics.jsonl has.

Usage: python check.py PATH/oxteam
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CONFIG = Path(__file__).resolve().parents[2] / "configs/quickstart.toml"


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.argv[1], "train", CONFIG, "--quiet", f"--set=trainer.output={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
        events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    records = [json.loads(line) for line in lines]
    for over in ("window", "epoch", "eval"):
        for metric in ("loss", "auc"):
            expected = [(r["batches"], r["metrics"][metric]) for r in records if r["over"] == over]
            found = events.Scalars(f"{over}/{metric}")
            assert len(expected) > 1
            for (step, value), event in zip(expected, found, strict=True):
                assert event.step == step and math.isclose(event.value, value, rel_tol=1e-6)
    print(f"TensorBoard reads {len(records)} records, with tags {events.Tags()['scalars']}")


if __name__ == "__main__":
    main()
