"""Train each preset with its default settings, and print its test AUC on three sets of data."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from run import BINARY, ROOT

PRESETS = ("lr", "fm", "dnn", "wide-deep", "deepfm", "dcnv2", "dlrm")
CONFIG = """
[dataset]
ins_id = true
slots = [
  { name = "label", type = "label" },
  { name = "dense", type = "float", width = 13 },
  { name = "C1..C26", type = "id" },
]
"""


def train(config: Path, preset: str, files: tuple[Path, Path], rounds: int) -> tuple[float, float]:
    """The medians of the test AUC and of the rows per second."""
    command = [str(BINARY), "train", str(config), "--json", "--quiet", "--overwrite"]
    command += [f"--set=model.preset={preset}", f"--set=dataset.files={files[0]}"]
    command += [f"--set=eval.files={files[1]}"]
    seeds = [f"--set=trainer.seed={seed}" for seed in range(rounds)]
    reports = [json.loads(subprocess.check_output([*command, seed])) for seed in seeds]
    auc = statistics.median(report["eval"]["auc"] for report in reports)
    return auc, statistics.median(report["rows_per_s"] for report in reports)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="the folder of setup.sh")
    parser.add_argument("adult", type=Path, nargs=2, metavar="ADULT", help="training and test file")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    data, adult = args.work.resolve() / "data", (args.adult[0], args.adult[1])
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)

    with tempfile.TemporaryDirectory() as scratch:
        clicks, sample, census = (Path(scratch) / name for name in ("a.toml", "sample", "b.toml"))
        clicks.write_text(CONFIG)
        with min((data / "train").iterdir()).open() as first:
            sample.write_text("".join(itertools.islice(first, 10_000)))
        label = ["--label=15", "--positive=>50K", "--positive=>50K.", "--model=lr"]
        census.write_bytes(subprocess.check_output([BINARY, "init", adult[0], *label]))
        print("| Preset | 1,000,000 rows | Rows/s | 10,000 rows | Adult |\n|---|--:|--:|--:|--:|")
        for preset in PRESETS:
            auc, rate = train(clicks, preset, (data / "train", data / "test"), args.rounds)
            small, _ = train(clicks, preset, (sample, data / "test"), 5 * args.rounds)
            real, _ = train(census, preset, adult, args.rounds)
            print(f"| `{preset}` | {auc:.4f} | {round(rate, -3):,.0f} | {small:.4f} | {real:.4f} |")


if __name__ == "__main__":
    main()
