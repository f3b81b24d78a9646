"""Train for a long time with dumps, checkpoints and eviction, and see that nothing grows."""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from run import BINARY

SLOTS, FILES, ROWS_PER_FILE, PERIODS = 10, 4, 20_000, 6
# The command puts a new number in the place of each `@`, so a third of the ids never come again.
CONFIG = """
[trainer]
epochs = 1_000_000
output = "out"

[dataset]
files = ["train"]
pipe_command = 'sleep 0.5; sed "s/@/$$/g"'
readers = 2
ins_id = true
shuffle = "local"
shuffle_buffer = 10_000
on_bad_row = "skip"
slots = [{ name = "click", type = "label" }, { name = "S1..S10", type = "id" }]

[eval]
files = ["train/part-0"]

[model]
loss = "loss"
outputs = ["logit"]
tables = [{ name = "emb", dim = 8, decay = 0.9, min_score = 0.01, memory_gb = 0.1 }]
layers = [
  { name = "vectors", op = "embedding", inputs = ["S1..S10"], table = "emb" },
  { name = "hidden", op = "linear", inputs = ["vectors"], units = 16, activation = "relu" },
  { name = "logit", op = "linear", inputs = ["hidden"], units = 1 },
  { name = "loss", op = "sigmoid_cross_entropy", inputs = ["logit", "click"] },
]
metrics = [{ name = "auc", op = "auc", inputs = ["logit", "click"] }]

[optimizer]
type = "adagrad"
learning_rate = 0.05

[dump]
fields = ["logit"]
epochs = "all"
file_num = 2
converter = "gzip -1"

[checkpoint]
every_seconds = 15
keep = 2
"""


def write_run(folder: Path) -> None:
    rng = random.Random(1)
    (folder / "soak.toml").write_text(CONFIG)
    (folder / "train").mkdir()
    for number in range(FILES):
        lines = ["a bad row\n"]
        for row in range(ROWS_PER_FILE):
            ids = (f"1 {rng.choice(['', '', '@'])}{rng.randrange(10**5)}" for _ in range(SLOTS))
            lines.append(f"1 {number}-{row} 1 {rng.randrange(2)} {' '.join(ids)}\n")
        (folder / f"train/part-{number}").write_text("".join(lines))


def sample(process: Path) -> tuple[float, int, int]:
    """Resident MB, threads and open files."""
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    resident = int(status["VmRSS"].split()[0]) * 1024 / 1e6
    return resident, int(status["Threads"]), len(list((process / "fd").iterdir()))


def watch(run: subprocess.Popen[bytes], seconds: float) -> list[float]:
    """The most of each measure over so long."""
    samples, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        if run.poll() is not None:
            raise SystemExit(f"the run has ended early, with status {run.returncode}")
        samples.append(sample(Path(f"/proc/{run.pid}")))
        time.sleep(0.05)
    return [max(measure) for measure in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--binary", type=Path, default=BINARY)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, peaks = Path(scratch), []
        write_run(folder)
        print("| Until minute | Peak MB | Most threads | Most open files |\n|--:|--:|--:|--:|")
        with subprocess.Popen([args.binary, "train", folder / "soak.toml", "--quiet"]) as run:
            try:
                for period in range(1, PERIODS + 1):
                    peaks.append(watch(run, 60 * args.minutes / PERIODS))
                    cells = [args.minutes * period / PERIODS, *peaks[-1]]
                    print("| " + " | ".join(f"{cell:.0f}" for cell in cells) + " |", flush=True)
            finally:
                run.terminate()
        records = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
        last = [record for record in records if "tables" in record][-1]
        newest = max((folder / "out/checkpoints").glob("checkpoint-*"))
        subprocess.run([args.binary, "inspect", newest], check=True, stdout=subprocess.DEVNULL)
        print(f"\nEpoch {last['epoch']}, {newest.name}, tables: {last['tables']}")
    # The table fills in the first period. Threads and files come and go with each input file.
    if any(late > 1.05 * early + 4 for early, late in zip(peaks[1], peaks[-1], strict=True)):
        raise SystemExit("something has grown")


if __name__ == "__main__":
    main()
