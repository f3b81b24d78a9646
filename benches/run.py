"""Time oxteam beside PaddlePaddle, PyTorch, FBGEMM and Vowpal Wabbit, and print one table.

Each round runs every contender once, so that a busy minute slows all of them alike.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import chart

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / "target/release/oxteam"
TRAFFIC = ("traffic-plain", "traffic-gzip", "traffic-cache")
WORKLOADS = ("lr", "dnn-small", "dnn-400", "dnn-400-bf16", *TRAFFIC, "dump", "load")
# oxteam's runs are short, and so vary more than the peers'.
RUNS_PER_ROUND = 3
PEERS = {"paddle": "PaddlePaddle", "torch": "PyTorch", "fbgemm": "FBGEMM", "vw": "Vowpal Wabbit"}
DNN_400_FLOPS_PER_ROW = 2_577_600
# About 20 MB/s a file, far below what the workers produce.
SLOW_CONVERTER = "while [ $(head -c 1000000 | wc -c) -gt 0 ]; do sleep 0.05; done"


@dataclass(frozen=True)
class Sample:
    """One timed run, or the medians of several."""

    rows_per_s: float
    peak_mb: float
    auc: float | None


def median(samples: list[Sample]) -> Sample:
    aucs = [sample.auc for sample in samples if sample.auc is not None]
    return Sample(
        statistics.median(sample.rows_per_s for sample in samples),
        statistics.median(sample.peak_mb for sample in samples),
        statistics.median(aucs) if aucs else None,
    )


def build_bench(name: str) -> str:
    """The path of one of the Rust benchmarks."""
    command = ["cargo", "bench", f"--bench={name}", "--no-run", "--quiet", "--message-format=json"]
    targets = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    built = next(t for t in targets if t.get("target", {}).get("kind") == ["bench"])
    return str(built["executable"])


def data_of(work: Path, workload: str) -> Path:
    if workload in TRAFFIC:
        return work / "data-traffic"
    return work / ("data-small" if workload.startswith("dnn-400") else "data")


@functools.cache
def count_lines(folder: Path) -> int:
    return sum(part.read_bytes().count(b"\n") for part in folder.iterdir())


def read_through(folder: Path) -> None:
    """Brings the files into the page cache."""
    for part in folder.iterdir():
        with part.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(value)


def run_oxteam(
    data: Path,
    workload: str,
    extra: dict[str, object] | None = None,
    launcher: Sequence[str] = (),
    binary: Path = BINARY,
) -> Sample:
    """One run of the release binary. Unlike the peers', its peak memory includes the scoring."""
    training = workload not in ("dump", "load")
    suffix = "-plain" if workload == "traffic-plain" else ""
    settings: dict[str, object] = {"dataset.files": [f"{data}/train{suffix}"], **(extra or {})}
    rows = count_lines(data / ("train-plain" if workload in TRAFFIC else "train"))
    read_through(data / f"train{suffix}")
    name = "traffic" if workload in TRAFFIC else workload.removesuffix("-bf16")
    if workload.endswith("-bf16"):
        settings["trainer.precision"] = "bf16"
    if workload == "traffic-cache":
        settings["dataset.cache"] = str(data / "cache")
    with tempfile.TemporaryDirectory() as scratch:
        dumping = workload == "dump" or "dump.fields" in settings
        if training:
            settings["eval.files"] = [f"{data}/test{suffix}"]
        if dumping:
            settings["dump.path"] = scratch
        config = ROOT / f"configs/bench-{name}.toml"
        command = [str(binary), "train" if training else "infer", str(config), "--json"]
        command += [f"--set={key}={as_toml(value)}" for key, value in settings.items()]
        # GNU time forks from a small process; a child of this one would inherit its peak.
        peak = Path(scratch) / "peak"
        timed = ["/usr/bin/time", "--format=%M", f"--output={peak}", *launcher, *command]
        done = subprocess.run(timed, check=False, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        report = json.loads(done.stdout)
        peak_mb = int(peak.read_text()) * 1024 / 1e6
        written = sum(part.read_bytes().count(b"\n") for part in Path(scratch).glob("part-*"))
    if report["rows_used"] != rows or (workload == "dump" and written != rows):
        raise SystemExit(f"{workload}: {rows} rows in, {written} lines out, and {report}")
    if workload == "load":
        [seconds] = re.findall(r"loaded \d+ rows into memory in ([\d.]+) s", done.stderr)
        return Sample(rows / float(seconds), peak_mb, None)
    return Sample(report["rows_per_s"], peak_mb, report["eval"]["auc"] if training else None)


def run_fbgemm(work: Path, data: Path, dim: int = 8) -> Sample:
    script = [f"{work}/torch/bin/python", "-B", f"{ROOT}/benches/peers/traffic_peers.py"]
    done = subprocess.run(
        [*script, data, "--peer=fbgemm", f"--dim={dim}"],
        env=os.environ | {"PYTHONPATH": str(work / "fbgemm")},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(f"FBGEMM failed; has setup.sh run?\n{done.stderr[-2000:]}")
    line = json.loads(done.stdout.splitlines()[-1])
    return Sample(line["examples_per_s"], line["peak_rss_mb"], line["test_auc"])


def run_peers(work: Path, workload: str) -> Iterator[tuple[str, str, Sample]]:
    """Each peer in each setting that may be its fastest: the peer, the setting and the result."""
    if workload in TRAFFIC:
        yield "fbgemm", "", run_fbgemm(work, data_of(work, workload))
    pythons = {f"{peer.upper()}_PYTHON": str(work / peer / "bin/python") for peer in PEERS}
    script = ROOT / "benches/peers/run_all.sh"
    done = subprocess.run(
        ["bash", str(script), str(data_of(work, workload)), workload],
        env=os.environ | pythons | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(f"a peer failed on {workload}; has setup.sh run?\n{done.stderr[-2000:]}")
    for line in map(json.loads, done.stdout.splitlines()):
        sample = Sample(line["examples_per_s"], line["peak_rss_mb"], line["test_auc"])
        yield line["peer"].split("-")[0], line.get("dataset") or line.get("parallel", ""), sample


def sgemm_ceiling(work: Path) -> float:
    """One core's best GFLOP/s, of any library that PyTorch's environment has."""
    command = [f"{work}/torch/bin/python", "-B", f"{ROOT}/benches/peers/sgemm.py"]
    lines = map(json.loads, subprocess.check_output(command).splitlines())
    return float(max(line.get("gflops", 0) for line in lines))


def start_up(work: Path, workload: str) -> float:
    """The median seconds of a whole process that trains on one row."""
    with (
        tempfile.NamedTemporaryFile() as data,
        next((work / "data/train").iterdir()).open("rb") as part,
    ):
        data.write(part.readline())
        data.flush()
        config, times = ROOT / f"configs/bench-{workload}.toml", []
        for _ in range(9):
            started = time.perf_counter()
            subprocess.check_output(
                [BINARY, "train", config, "--quiet", f"--set=dataset.files={data.name}"]
            )
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def print_table(
    results: dict[tuple[str, str, str], list[Sample]], workloads: list[str]
) -> list[tuple[str, str, float]]:
    """Returns each workload and peer, with oxteam's lead."""
    leads = []
    print("| Workload | Trainer | Rows/s | oxteam's speed-up | Test AUC | Peak memory, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for workload in workloads:
        ours = median(results[workload, "oxteam", ""])
        for trainer, title in {"oxteam": "oxteam", **PEERS}.items():
            settings = {k[2]: median(v) for k, v in results.items() if k[:2] == (workload, trainer)}
            if not settings:
                continue
            setting, best = max(settings.items(), key=lambda entry: entry[1].rows_per_s)
            cells = [
                f"`{workload}`" if trainer == "oxteam" else "",
                f"{title} ({setting})" if setting else title,
                f"{round(best.rows_per_s, -2):,.0f}",
                "" if trainer == "oxteam" else f"{ours.rows_per_s / best.rows_per_s:.2f}x",
                "" if best.auc is None else f"{best.auc:.4f}",
                f"{best.peak_mb:.0f}",
            ]
            print("| " + " | ".join(cells) + " |")
            if trainer != "oxteam":
                leads.append((workload, title, ours.rows_per_s / best.rows_per_s))
    return leads


def prepare(parser: argparse.ArgumentParser, rounds: int) -> argparse.Namespace:
    """Parses the command line, with `work` and `rounds` added, and builds the binary."""
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="the folder of setup.sh")
    parser.add_argument("--rounds", type=int, default=rounds)
    args = parser.parse_args()
    args.work = args.work.resolve()
    if args.rounds < 1 or not (args.work / "data/train").is_dir():
        parser.error("run setup.sh on WORK_DIR first, and ask for one round or more")
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    return args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the leads")
    args = prepare(parser, rounds=3)
    work = args.work

    results: dict[tuple[str, str, str], list[Sample]] = defaultdict(list)
    for round_ in range(args.rounds):
        for workload in args.only:
            print(f"round {round_ + 1}: {workload}", file=sys.stderr)
            data = data_of(work, workload)
            if workload == "traffic-cache":
                run_oxteam(data, workload)  # Builds the cache, or brings it into the page cache.
            runs = (run_oxteam(data, workload) for _ in range(RUNS_PER_ROUND))
            results[workload, "oxteam", ""].extend(runs)
            for peer, setting, sample in run_peers(work, workload):
                results[workload, peer, setting].append(sample)
    leads = print_table(results, args.only)
    if args.chart:
        args.chart.write_text(chart.draw(leads))

    if "dnn-400" in args.only:
        ours = median(results["dnn-400", "oxteam", ""]).rows_per_s * DNN_400_FLOPS_PER_ROW / 1e9
        ceiling = 2 * sgemm_ceiling(work)
        print(f"\n`dnn-400`: {ours:.0f} GFLOP/s, {ours / ceiling:.0%} of two cores' {ceiling:.0f}")
        print(f"\nStart-up of `dnn-400`: {start_up(work, 'dnn-400'):.3f} s")
    if "dnn-small" in args.only:
        dump: dict[str, object] = {"dump.fields": ["pred", "fc2"], "dump.converter": SLOW_CONVERTER}
        held = run_oxteam(work / "data", "dnn-small", dump)
        print(
            f"\n`dnn-small`, dumping through a slow converter: "
            f"{round(held.rows_per_s, -2):,.0f} rows/s, peak {held.peak_mb:.0f} MB"
        )


if __name__ == "__main__":
    main()
