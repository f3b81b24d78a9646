"""Time other shapes of `traffic` beside FBGEMM, and what counts, locks and more rows cost."""

from __future__ import annotations

import argparse
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from run import BINARY, ROOT, Sample, median, prepare, run_fbgemm, run_oxteam


@dataclass(frozen=True)
class Shape:
    slots: int = 100
    max_ids: int = 15
    dim: int = 8
    rows: int = 40_960

    def data(self, work: Path) -> Path:
        """Generates the rows, unless that has been done."""
        if (self.slots, self.max_ids) == (Shape.slots, Shape.max_ids):
            return work / "data-traffic"
        folder = work / f"data-traffic-{self.slots}-{self.max_ids}"
        script = [f"{work}/torch/bin/python", "-B", f"{ROOT}/benches/peers/make_traffic.py"]
        sizes = [f"--slots={self.slots}", f"--max-ids={self.max_ids}", f"--rows={self.rows}"]
        if not (folder / "test.npz").exists():
            subprocess.run([*script, folder, *sizes, "--only-plain"], check=True)
        return folder

    def run(self, work: Path, binary: Path = BINARY) -> Sample:
        names = f"S1..S{self.slots}"
        settings: dict[str, object] = {
            "dataset.slots[1].name": names,
            "model.layers[0].inputs": [names],
            "model.tables[0].dim": self.dim,
        }
        return run_oxteam(self.data(work), "traffic-plain", settings, binary=binary)


SHAPES = [
    Shape(),
    Shape(slots=10, rows=409_600),
    Shape(slots=1000, max_ids=3, rows=20_480),
    Shape(slots=4, max_ids=399),
    Shape(dim=4),
    Shape(dim=32),
    Shape(dim=128),
]


def print_shapes(work: Path, rounds: int, baseline: Path | None) -> None:
    print("| Slots | Ids in a slot | `dim` | Rows/s | Speed-up over FBGEMM |", end=" ")
    print("Test AUC, and FBGEMM's |" + (" Speed-up over the baseline |" if baseline else ""))
    print("|--:" * (7 if baseline else 6) + "|")
    for shape in SHAPES:
        ours, peers, others = [], [], []
        for _ in range(rounds):
            ours.append(shape.run(work))
            peers.append(run_fbgemm(work, shape.data(work), shape.dim))
            others += [shape.run(work, baseline)] if baseline else []
        cells = [f"{shape.slots:,}", f"1 to {shape.max_ids}", str(shape.dim)]
        cells += [f"{round(median(ours).rows_per_s, -2):,.0f}", f"{ratio(ours, peers):.2f}x"]
        cells += [f"{median(ours).auc:.4f}, {median(peers).auc:.4f}"]
        cells += [f"{ratio(ours, others):.2f}x"] if baseline else []
        print("| " + " | ".join(cells) + " |", flush=True)


def ratio(ours: list[Sample], others: list[Sample]) -> float:
    return statistics.median(a.rows_per_s / b.rows_per_s for a, b in zip(ours, others, strict=True))


def print_counts(data: Path, rounds: int) -> None:
    counts: dict[str, object] = {"model.tables[0].clicks": "label", "model.tables[0].memory_gb": 1}
    runs = [[run_oxteam(data, "traffic-plain", it) for it in ({}, counts)] for _ in range(rounds)]
    plain, counted = map(list, zip(*runs, strict=True))
    print(f"\nA table with counts and a budget takes {ratio(plain, counted):.2f} times as long.")


def print_inputs(data: Path) -> None:
    print("\n| Input | Share of a step for which the cursor is locked |", end=" ")
    print("Peak MB, and with ten times the rows |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory(dir=data) as cache:
        for title, files, extra in [
            ("Plain text", data / "train-plain", []),
            ("gzip", data / "train", []),
            ("The cache", data / "train", [f"--set=dataset.cache={cache}"]),
        ]:
            command = ["/usr/bin/time", "--format=peak %M", str(BINARY), "train"]
            command += [f"{ROOT}/configs/bench-traffic.toml", "--set=trainer.debug=true", *extra]
            logs = [
                subprocess.run(
                    [*command, f"--set=dataset.files={[str(files)] * copies}"],
                    check=True,
                    capture_output=True,
                    text=True,
                ).stderr
                for copies in (1, 1, 10)  # The first run builds the cache.
            ]
            [share] = re.findall(r"the cursor for .* ([\d.]+%)", logs[1])
            peaks = [int(re.findall(r"peak (\d+)", log)[-1]) * 1024 / 1e6 for log in logs[1:]]
            print(f"| {title} | {share} | {peaks[0]:.0f}, {peaks[1]:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another oxteam binary to time on the shapes")
    args = prepare(parser, rounds=3)
    print_shapes(args.work, args.rounds, args.baseline)
    print_counts(args.work / "data-traffic", 5 * args.rounds)
    print_inputs(args.work / "data-traffic")


if __name__ == "__main__":
    main()
