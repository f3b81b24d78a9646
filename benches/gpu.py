"""Check oxteam on a GPU and time it there, beside eager PyTorch where that is installed.

It needs this folder, configs/, the oxteam binary and NumPy; no Rust and no network. It goes on past
a step that fails, keeps to a time limit, and exits with 1 unless every step has worked and every
speed counts.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_workloads import WORKLOADS, Workload
from run import BINARY, ROOT

# A speed counts only if the test AUC after one epoch is at most this far below the CPU's.
AUC_SLACK = 0.01
# The first epoch lies within the ramp, so the timed ones are compared with those of one stream.
# They overfit, which makes their test AUC vary more.
LATER_AUC_SLACK = 0.02
# Below this, the CPU's own AUC could not tell a working GPU from a broken one.
LEAST_AUC = 0.55
# By then the ramp has let a second stream in, and the graphs have been captured.
WARM_BATCHES = 160
# The CPU's reference splits a batch into parts of this size, so that it can use many cores.
CPU_BATCH = 512
ONE_STREAM = "one stream"
PRECISIONS: dict[str, dict[str, object]] = {
    "f32": {},
    "tf32": {"trainer.tf32": True},
    "bf16": {"trainer.precision": "bf16"},
}


@dataclasses.dataclass
class Speed:
    """One line of the table."""

    workload: str
    precision: str
    trainer: str
    rows_per_s: float
    auc: float
    # Why it does not count, if it does not.
    objection: str = ""


class Session:
    """Runs the steps, and saves each result at once, so that an interruption loses nothing."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.end = args, time.monotonic() + 60 * args.minutes
        self.steps: dict[str, str] = {}
        self.speeds: list[Speed] = []
        self.cpu_aucs: dict[str, float] = {}
        self.one_stream_aucs: dict[str, float] = {}
        args.out.mkdir(parents=True, exist_ok=True)
        for name in ("log.txt", "profile.txt"):
            (args.out / name).write_text("")

    def run(self, step: str, command: list[object], log: str = "log.txt") -> str:
        """The command's output, even if it fails. No step gets more than a third of the time."""
        words, started = [str(word) for word in command], time.monotonic()
        limit = min(self.end - started, 20 * self.args.minutes)
        outputs, outcome = [b"", b""], "FAILED: no time was left for it"
        try:
            if limit > 0:
                environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
                done = subprocess.run(
                    words, env=environment, capture_output=True, timeout=limit, check=False
                )
                outputs = [done.stdout, done.stderr]
                outcome = f"FAILED with status {done.returncode}" if done.returncode else "passed"
        except subprocess.TimeoutExpired as late:
            outputs, outcome = [late.stdout or b"", late.stderr or b""], "FAILED: it took too long"
        except OSError as error:
            outcome = f"FAILED: {error}"
        stdout, stderr = (output.decode(errors="replace") for output in outputs)
        self.steps[step] = outcome
        print(f"{step}: {outcome} ({time.monotonic() - started:.0f} s)", file=sys.stderr)
        with (self.args.out / log).open("a") as file:
            file.write(f"== {step}: {outcome}\n$ {' '.join(words)}\n{stdout}{stderr}\n")
        return stdout

    def has_passed(self, step: str) -> bool:
        return self.steps.get(step) == "passed"

    def write(self) -> str:
        """Writes the figures, and returns them as text."""
        lines = [
            "| Workload | Precision | Trainer | Rows/s | Times PyTorch | Test AUC | CPU's AUC"
            " | Counts |",
            "|---|---|---|--:|--:|--:|--:|---|",
        ]
        for own in self.speeds:
            rivals = [
                other.rows_per_s
                for other in self.speeds
                if (other.workload, other.precision) == (own.workload, own.precision)
                and other.trainer.startswith("PyTorch")
                and not other.objection
            ]
            ratio = f"{own.rows_per_s / max(rivals):.2f}" if rivals and not own.objection else ""
            cells = [own.workload, own.precision, own.trainer, f"{own.rows_per_s:,.0f}", ratio]
            cells += [f"{auc:.4f}" for auc in (own.auc, self.cpu_aucs.get(own.workload, math.nan))]
            cells.append(f"no: {own.objection}" if own.objection else "yes")
            lines.append(f"| {' | '.join(cells)} |")
        lines += ["", *(f"- {step}: {outcome}" for step, outcome in self.steps.items())]
        text, speeds = "\n".join(lines) + "\n", [dataclasses.asdict(it) for it in self.speeds]
        figures = {"steps": self.steps, "cpu_aucs": self.cpu_aucs, "speeds": speeds}
        (self.args.out / "figures.md").write_text(text)
        (self.args.out / "figures.json").write_text(json.dumps(figures, indent=1))
        return text

    def add(self, speed: Speed) -> None:
        reference = self.cpu_aucs.get(speed.workload, 0)
        if reference < LEAST_AUC:
            speed.objection = "the CPU has given no AUC to compare with"
        elif not speed.auc >= reference - AUC_SLACK:
            speed.objection = "its AUC is below the CPU's"
        self.speeds.append(speed)
        self.write()

    def generate(self, workload: Workload) -> None:
        folder, step = self.folder_of(workload), f"data for {workload.name}"
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=self.args.data))
            self.run(step, workload.generate(draft))
            if self.has_passed(step):
                draft.rename(folder)

    def folder_of(self, workload: Workload) -> Path:
        return Path(self.args.data / f"{workload.name}-{workload.rows}")

    def check(self, scratch: Path) -> None:
        on_cpu = self.args.device == "cpu"
        self.run("doctor", [self.args.binary, "doctor", *([] if on_cpu else ["--require-gpu"])])
        runs = [(name, self.args.device, "") for name in ("gpu", "quickstart", "heter")]
        # With several cards, this goes through NCCL.
        runs.append(("gpu", "cpu" if on_cpu else "cuda", "sync"))
        for name, device, worker in runs:
            config, out = f"configs/{name}.toml", scratch / f"{name}{worker}"
            sets = [f"--set=trainer.device={device}", f"--set=trainer.output={out}"]
            sets += [f"--set=trainer.worker={worker}"] if worker else []
            step = f"{config} with {worker} on {device}" if worker else config
            self.run(step, [self.args.binary, "train", ROOT / config, *sets])

    def train(
        self, step: str, workload: Workload, settings: dict[str, object], log: str = "log.txt"
    ) -> list[Any]:
        """The run's lines of metrics.jsonl, or none if it fails."""
        folder = self.folder_of(workload)
        with tempfile.TemporaryDirectory(dir=self.args.data) as output:
            usual = {
                "dataset.readers": self.args.readers,
                "eval.files": [str(folder / f"test{workload.suffix}")],
                "trainer.device": self.args.device,
                "trainer.output": output,
                "trainer.log_every": 1 << 40,
            }
            self.run(step, workload.train(self.args.binary, folder, usual | settings), log)
            if not self.has_passed(step):
                return []
            return list(map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines()))

    def find_cpu_auc(self, workload: Workload) -> None:
        settings = {
            "trainer.device": "cpu",
            "trainer.worker": "sync",
            "trainer.batches_per_step": workload.batch // CPU_BATCH,
            "dataset.batch_size": CPU_BATCH,
        }
        for auc in aucs_of(self.train(f"{workload.name} on the CPU", workload, settings), "eval"):
            self.cpu_aucs[workload.name] = auc

    def time_oxteam(
        self, workload: Workload, precision: str, how: str, settings: dict[str, object]
    ) -> None:
        """The rate is the median of the later epochs of one run, as that run has timed them."""
        warm = math.ceil(self.args.warm_batches * workload.batch / workload.rows)
        settings = settings | PRECISIONS[precision] | {"trainer.epochs": warm + self.args.epochs}
        lines = self.train(f"{workload.name}, {precision}, {how}", workload, settings)
        if lines:
            rates = [line["rows_per_s"] for line in lines if line["over"] == "epoch"]
            rate, tested = statistics.median(rates[warm:]), aucs_of(lines, "eval")
            later = statistics.mean(tested[warm:])
            if how == ONE_STREAM:
                self.one_stream_aucs[workload.name] = later
            is_intact = later >= self.one_stream_aucs.get(workload.name, math.inf) - LATER_AUC_SLACK
            objection = "" if is_intact else "its timed epochs do not match those of one stream"
            trainer = f"oxteam, {how}"
            self.add(Speed(workload.name, precision, trainer, rate, tested[0], objection))

    def time_torch(self, workload: Workload) -> None:
        command: list[object] = [sys.executable, ROOT / "benches/peers/torch_gpu_peer.py"]
        command += [self.folder_of(workload), "--workload", workload.name]
        command += ["--device", self.args.device, "--batch", workload.batch]
        command += ["--learning-rate", workload.learning_rate]
        command += ["--initial-accumulator", workload.initial_accumulator]
        command += ["--precisions", *workload.precisions]
        for text in self.run(f"{workload.name} in PyTorch", command).splitlines():
            if text.startswith("{"):
                line = json.loads(text)
                trainer = f"PyTorch, {line['gradient']} table gradient"
                rate, auc = line["examples_per_s"], line["test_auc"]
                self.add(Speed(workload.name, line["precision"], trainer, rate, auc))


def aucs_of(lines: list[Any], over: str) -> list[float]:
    return [line["metrics"]["auc"] or 0.0 for line in lines if line["over"] == over]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR", help="for the figures and the logs")
    parser.add_argument("--data", type=Path, help="keep the 3 GB of generated data here")
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--device", default="cuda:0", help="`cpu` tries this script without a GPU")
    parser.add_argument("--readers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for all of it")
    names = [workload.name for workload in WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--epochs", type=int, default=5, help="timed, after the warm-up")
    parser.add_argument("--warm-batches", type=int, default=WARM_BATCHES)
    parser.add_argument("--most-rows", type=int, default=sys.maxsize, help="for a short trial")
    args = parser.parse_args()
    args.binary = args.binary.resolve()
    if not args.binary.is_file() or min(args.epochs, args.readers, args.most_rows) < 1:
        parser.error("--binary must name the oxteam binary, and the counts must be 1 or more")
    return args


def main() -> None:
    args = parse_arguments()
    chosen = [it for it in WORKLOADS if it.name in args.workloads]
    workloads = [dataclasses.replace(it, rows=min(it.rows, args.most_rows)) for it in chosen]
    session, in_memory = Session(args), dict[str, object]({"dataset.in_memory": True})
    with tempfile.TemporaryDirectory() as scratch:
        args.data = (args.data or Path(scratch)).resolve()
        args.data.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            generated = pool.map(session.generate, workloads)
            session.check(Path(scratch))
            list(generated)
        # What matters most comes first, in case the time runs out.
        for workload in workloads:
            session.find_cpu_auc(workload)
            alone = {"dataset.readers" if args.device == "cpu" else "trainer.streams": 1}
            fastest = workload.precisions[-1]
            session.time_oxteam(workload, fastest, ONE_STREAM, in_memory | alone)
            for precision in workload.precisions:
                session.time_oxteam(workload, precision, "in memory", in_memory)
            profiled = in_memory | PRECISIONS[fastest] | {"trainer.debug": True}
            profiled["trainer.epochs"] = 3
            session.train(f"profile of {workload.name}", workload, profiled, "profile.txt")
            if importlib.util.find_spec("torch"):
                session.time_torch(workload)
        for workload in workloads:
            session.time_oxteam(workload, workload.precisions[-1], "from text", {})
        plain = in_memory | {"trainer.plain_gpu": True}
        session.time_oxteam(workloads[0], workloads[0].precisions[0], "plain path", plain)
    session.speeds.sort(key=lambda it: (args.workloads.index(it.workload), it.precision))
    print(session.write())
    has_failed = not all(map(session.has_passed, session.steps))
    sys.exit(int(has_failed or any(speed.objection for speed in session.speeds)))


if __name__ == "__main__":
    main()
