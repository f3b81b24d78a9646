"""The workloads of the GPU benchmarks, with batches as large as a GPU wants them."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from run import ROOT


@dataclass(frozen=True)
class Workload:
    name: str
    # The script in peers/ that writes its data, with any options.
    generator: tuple[str, ...]
    # What follows `train` and `test` in the names of its folders of text.
    suffix: str
    rows: int
    batch: int
    learning_rate: float
    initial_accumulator: float
    precisions: tuple[str, ...]

    def generate(self, folder: Path) -> list[object]:
        """The command that writes its data."""
        script, *options = self.generator
        return [
            sys.executable,
            ROOT / "benches/peers" / script,
            folder,
            "--rows",
            self.rows,
            *options,
        ]

    def train(self, binary: Path, folder: Path, settings: dict[str, object]) -> list[object]:
        """The command that trains on it."""
        usual = {
            "dataset.files": [str(folder / f"train{self.suffix}")],
            "dataset.batch_size": self.batch,
            "optimizer.learning_rate": self.learning_rate,
            "optimizer.initial_accumulator": self.initial_accumulator,
        }
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (usual | settings).items()]
        return [binary, "train", ROOT / f"configs/bench-{self.name}.toml", "--json", *sets]


WORKLOADS = (
    Workload("dnn-400", ("make_data.py",), "", 1 << 20, 8192, 0.01, 1e-8, ("f32", "tf32", "bf16")),
    Workload(
        "dlrm-dcnv2", ("make_multi_hot.py",), "", 1 << 18, 8192, 0.004, 1e-7, ("tf32", "bf16")
    ),
    Workload(
        "traffic",
        ("make_traffic.py", "--only-plain"),
        "-plain",
        1 << 16,
        2048,
        0.01,
        1e-8,
        ("f32",),
    ),
)
