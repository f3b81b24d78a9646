"""Train FuxiCTR's DNN on Frappe_x1 with the settings that the BARS benchmark publishes for it.

It prints one line of JSON: the seconds and the AUC of each validation, and the test AUC. The rows
are tensors before the clock starts, which spares FuxiCTR its own slower loader.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel

BATCH, DIM, HIDDEN, DROPOUT, PENALTY, RATE = 4096, 10, [400, 400, 400], 0.2, 0.05, 0.001
Columns = dict[str, torch.Tensor]


class Batches:
    def __init__(self, names: list[str], rows: torch.Tensor, shuffle: bool) -> None:
        self.names, self.rows, self.shuffle = names, rows, shuffle

    def __len__(self) -> int:
        return -(-len(self.rows) // BATCH)

    def __iter__(self) -> Iterator[Columns]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.shuffle else self.rows
        for batch in rows.split(BATCH):
            yield dict(zip(self.names, batch.T.contiguous(), strict=True))


class Network(BaseModel):  # type: ignore[misc]
    """FuxiCTR's package has the layers and the training loop, but no finished models."""

    def __init__(self, features: FeatureMap, folder: str) -> None:
        usual = {"model_root": folder, "metrics": ["AUC"], "verbose": 0}
        super().__init__(features, embedding_regularizer=PENALTY, **usual)
        self.vectors = FeatureEmbedding(features, DIM)
        width = DIM * len(features.features)
        self.layers = MLP_Block(width, HIDDEN, output_dim=1, dropout_rates=DROPOUT, batch_norm=True)
        self.compile("adam", "binary_crossentropy", RATE)
        self.reset_parameters()
        self.scores: list[tuple[float, float]] = []
        self.started = time.monotonic()

    def forward(self, batch: Columns) -> Columns:
        vectors = self.vectors(self.get_inputs(batch), flatten_emb=True)
        return {"y_pred": self.layers(vectors).sigmoid()}

    def evaluate(self, *args: Any, **keys: Any) -> Any:
        metrics = super().evaluate(*args, **keys)
        self.scores.append((time.monotonic() - self.started, metrics["AUC"]))
        return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of train.csv, valid.csv and test.csv")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    files = [args.data / f"{name}.csv" for name in ("train", "valid", "test")]
    names = files[0].read_text().partition("\n")[0].split(",")
    parts = [np.loadtxt(file, np.int64, delimiter=",", skiprows=1) for file in files]
    rows, features = np.concatenate(parts), FeatureMap("frappe", "")
    features.labels = names[:1]
    for column, name in enumerate(names[1:], 1):
        values, rows[:, column] = np.unique(rows[:, column], return_inverse=True)
        features.features[name] = {"type": "categorical", "source": "", "vocab_size": len(values)}
    tensors = torch.from_numpy(rows).split([len(part) for part in parts])
    train, valid, test = (Batches(names, part, part is tensors[0]) for part in tensors)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "frappe").mkdir()
        network = Network(features, folder)
        network.fit(train, epochs=100, validation_data=valid)
        test_auc = network.evaluate(test, metrics=["AUC"])["AUC"]
    print(json.dumps({"validations": network.scores[:-1], "test_auc": test_auc}))


if __name__ == "__main__":
    main()
