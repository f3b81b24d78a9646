"""Time one call of the Predictor and of onnxruntime on `dnn-small`, and print one table."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from formats import Row
from run import BINARY, ROOT, build_bench

CALLS = 1000


def time_onnxruntime(
    model: Path, calls: list[list[Row]], threads: int
) -> tuple[float, list[float]]:
    """The median seconds, and the first call's scores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(model), options)
    feeds = []
    for rows in calls:
        ids = np.array([row.ids for row in rows], np.int64)
        arrays = {f"C{n + 1}": ids[:, n : n + 1].copy() for n in range(ids.shape[1])}
        arrays["dense"] = np.array([row.dense for row in rows], np.float32)
        feeds.append(arrays)
    times = []
    for feed in feeds:
        started = time.perf_counter()
        session.run(["pred"], feed)
        times.append(time.perf_counter() - started)
    return statistics.median(times), session.run(["pred"], feeds[0])[0].ravel().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="the folder of setup.sh")
    data = parser.parse_args().work.resolve() / "data"
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    bench = build_bench("predictor")
    lines = (line for part in sorted((data / "test").iterdir()) for line in part.open())
    rows = [Row.parse(line) for line in itertools.islice(lines, 100 * CALLS)]
    print("| Rows | `Predictor` | onnxruntime | oxteam's lead |\n|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        model, exported, asked = (
            Path(scratch) / name for name in ("model", "m.onnx", "calls.json")
        )
        # With one id in each slot, the export needs no padding and is at its fastest.
        keys = [
            f"dataset.files={data}/train",
            f"trainer.output={scratch}",
            "dataset.slots[2].width=1",
        ]
        train = ["train", "configs/bench-dnn-small.toml", "-q", *(f"--set={key}" for key in keys)]
        for words in (train, ["export", str(model), "--output", str(exported)]):
            subprocess.run([str(BINARY), *words], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        for size in (1, 100):
            calls = [rows[size * call : size * (call + 1)] for call in range(CALLS)]
            plain = [[([*map(float, r.dense)], [*map(int, r.ids)]) for r in call] for call in calls]
            asked.write_text(json.dumps(plain))
            ours, theirs = [], []
            for _ in range(5):
                own = json.loads(subprocess.check_output([bench, model, asked]))
                seconds, scores = min(time_onnxruntime(exported, calls, count) for count in (1, 2))
                np.testing.assert_allclose(scores, own["scores"], rtol=0, atol=1e-5)
                ours.append(1e6 * own["seconds"])
                theirs.append(1e6 * seconds)
            a, b = statistics.median(ours), statistics.median(theirs)
            print(f"| {size} | {a:.1f} µs | {b:.1f} µs | {b / a:.1f}x |")


if __name__ == "__main__":
    main()
