"""Time a table that is ten times its memory budget beside the same table in memory."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from run import BINARY, ROOT, as_toml, build_bench, read_through

# The values of each slot, as in peers/make_data.py.
CRITEO = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip
DATA = {"criteo": CRITEO, "long": [10_000_000] * 26}
# A row with Adagrad's state, and the index of a table in memory.
INDEX_BYTES, BYTES_PER_WEIGHT = 22, 8
FLUSH_SECONDS = 0.25


@dataclass(frozen=True)
class Run:
    """One training of two epochs. In the second, the table has its full size throughout."""

    rows_per_s: list[float]
    cpu_seconds: float
    read_gb: float
    peak_mb: float
    ids: int


def make_data(work: Path, name: str, rows: int) -> Path:
    folder = work / f"data-{name}-{rows}"
    if not folder.exists():
        generator, staging = build_bench("long_tail"), Path(tempfile.mkdtemp(dir=work))
        for part in range(2):
            numbers = map(str, [part, rows // 2, *DATA[name]])
            subprocess.run([generator, staging / f"part-{part}", *numbers], check=True)
        staging.rename(folder)
    return folder


def drop_cached_pages(timer: int, folder: Path) -> None:
    """Takes the table's files out of the page cache. They have no names but their descriptors'."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for child in Path(f"/proc/{timer}/task/{timer}/children").read_text().split():
            for link in Path(f"/proc/{child}/fd").iterdir():
                if link.readlink().parent == folder:
                    with link.open("rb") as file:
                        os.fdatasync(file)
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(command: list[str], output: Path, uncached: Path | None = None) -> list[float]:
    """The command's seconds, its seconds of CPU, the GB that it read from disk and its peak MB."""
    figures = output.with_suffix(".time")
    timer = ["/usr/bin/time", "--format=%e %U %S %I %M", f"--output={figures}", *command]
    with output.open("wb") as out, subprocess.Popen(timer, stdout=out) as process:
        while process.poll() is None:
            if uncached:
                drop_cached_pages(process.pid, uncached)
            time.sleep(FLUSH_SECONDS)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    wall, user, system, blocks, peak = map(float, figures.read_text().split())
    return [wall, user + system, blocks * 512 / 1e9, peak * 1024 / 1e6]


def train(
    config: Path, data: Path, out: Path, table: dict[str, object], uncached: Path | None = None
) -> Run:
    settings: dict[str, object] = {
        "dataset.files": [str(data)],
        "model.tables": [table],
        "trainer.epochs": 2,
        "trainer.output": str(out),
        "trainer.overwrite": True,
    }
    command = [str(BINARY), "train", str(config), "--quiet"]
    command += [f"--set={key}={as_toml(value)}" for key, value in settings.items()]
    read_through(data)
    _, cpu_seconds, read_gb, peak_mb = timed(command, out.with_suffix(".log"), uncached)
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    rates = [record["rows_per_s"] for record in records if record["over"] == "epoch"]
    ids = max(record["tables"]["emb"]["ids"] for record in records if "tables" in record)
    return Run(rates, cpu_seconds, read_gb, peak_mb, ids)


def score(data: Path, out: Path, budget: float) -> None:
    """Scores one file with the last model, within its budget and with room for all of it."""
    for name, gigabytes in (("its budget", budget), ("all in memory", 1000)):
        command = [str(BINARY), "predict", str(out / "model"), str(data / "part-0")]
        scores = out.with_suffix(".scores")
        seconds, _, _, peak_mb = timed([*command, f"--memory-gb={gigabytes}"], scores)
        digest = hashlib.sha256(scores.read_bytes()).hexdigest()[:12]
        print(f"predict, {name}: {seconds:.1f} s, peak {peak_mb:.0f} MB, scores {digest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="a folder on the disk to test")
    parser.add_argument("--model", choices=["dnn-small", "dnn-400"], default="dnn-small")
    parser.add_argument("--data", choices=DATA, default="criteo")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--dim", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--uncached", action="store_true", help="also run without the page cache")
    parser.add_argument("--no-build", action="store_true", help="use the binary that is there")
    args = parser.parse_args()
    if not args.no_build:
        subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    data = make_data(args.work.resolve(), args.data, args.rows)
    config, table = ROOT / f"configs/bench-{args.model}.toml", {"name": "emb", "dim": args.dim}

    runs: dict[str, list[Run]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=args.work.resolve()) as scratch:
        out, cold = Path(scratch) / "out", Path(scratch) / "cold"
        for _ in range(args.rounds):
            whole = train(config, data, out, table)
            budget = whole.ids * (INDEX_BYTES + BYTES_PER_WEIGHT * args.dim) / 10 / 1e9
            on_disk = table | {"memory_gb": budget, "disk": str(cold)}
            runs["In memory"].append(whole)
            runs["On disk"].append(train(config, data, out, on_disk))
            if args.uncached:
                runs["On disk, uncached"].append(train(config, data, out, on_disk, cold))
            print(*(own[-1] for own in runs.values()), sep="\n", flush=True)
        score(data, out, budget)

    print(f"{whole.ids:,} ids, a budget of {budget * 1e3:.0f} MB, load {os.getloadavg()[0]:.1f}")
    print("| Table | Rows/s | Speed, epoch 1 | Epoch 2 | CPU seconds | GB read | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, own in runs.items():
        pairs = list(zip(own, runs["In memory"]))
        first, second = (
            statistics.median(run.rows_per_s[epoch] / base.rows_per_s[epoch] for run, base in pairs)
            for epoch in range(2)
        )
        rate = round(statistics.median(run.rows_per_s[0] for run in own), -3)
        cpu = statistics.median(run.cpu_seconds for run in own)
        read = statistics.median(run.read_gb for run in own)
        peak = max(run.peak_mb for run in own)
        speeds = f"{rate:,.0f} | {first:.2f} | {second:.2f}"
        print(f"| {name} | {speeds} | {cpu:.0f} | {read:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
