"""Time eager PyTorch on one device, on tensors that are already parsed and already there.

It prints a line for each precision, with a sparse and with a dense gradient of the table.
"""

from __future__ import annotations

import argparse
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import workloads
from report import Stopwatch, auc, emit

MODELS = {
    "dnn-400": workloads.MODELS["dnn-400"],
    "traffic": workloads.TRAFFIC,
    "dlrm-dcnv2": workloads.DLRM,
}


class Batch(NamedTuple):
    label: Tensor
    dense: Tensor
    ids: Tensor
    # Where each row's each slot starts among the ids, unless all have just one.
    offsets: Tensor | None


def load(path: Path, size: int, device: str) -> list[Batch]:
    arrays = dict(np.load(path))
    rows = len(arrays["label"])
    ids = arrays["index"] if "index" in arrays else arrays["ids"].ravel()
    sizes = (
        workloads.MULTI_HOT_SIZES if len(ids) > rows * workloads.SLOTS else [1] * workloads.SLOTS
    )
    lengths = arrays.get("lengths", np.tile(sizes, (rows, 1)))
    dense = arrays.get("dense", np.zeros((rows, 0), np.float32))
    starts, batches = np.concatenate([[0], np.cumsum(lengths.sum(1))]), []
    for first in range(0, rows, size):
        end = min(first + size, rows)
        own = lengths[first:end].ravel()
        columns = [arrays["label"][first:end].astype(np.float32), dense[first:end]]
        columns += [ids[starts[first] : starts[end]].astype(np.int64), np.cumsum(own) - own]
        label, floats, bags, offsets = (torch.from_numpy(it).to(device) for it in columns)
        batches.append(Batch(label, floats, bags, offsets if len(ids) > lengths.size else None))
    return batches


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def with_relus(widths: list[int]) -> list[nn.Module]:
    return [it for pair in pairwise(widths) for it in (linear(*pair), nn.ReLU(inplace=True))]


class Network(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: str, sparse: bool) -> None:
        super().__init__()
        model, is_dlrm, self.sparse = MODELS[workload], workload == "dlrm-dcnv2", sparse
        rows, slots, floats = workloads.VOCAB, workloads.SLOTS, workloads.DENSE
        if workload == "traffic":
            slots, floats = workloads.TRAFFIC_SLOTS, 0
            rows = slots * workloads.TRAFFIC_IDS_PER_SLOT
        table = torch.empty(rows, model.dim).uniform_(-model.embedding_range, model.embedding_range)
        self.table = nn.Parameter(table)
        bottom = [floats, *(workloads.DLRM_BOTTOM if is_dlrm else ())]
        width = slots * model.dim + bottom[-1]
        self.bottom = nn.Sequential(*with_relus(bottom))
        self.crosses = nn.ModuleList(
            nn.Sequential(linear(width, rank, bias=False), linear(rank, width))
            for rank in (workloads.DLRM_CROSS_RANKS if is_dlrm else ())
        )
        self.top = nn.Sequential(*with_relus([width, *model.hidden]), linear(model.hidden[-1], 1))

    def forward(self, batch: Batch) -> Tensor:
        if batch.offsets is None:
            rows = functional.embedding(batch.ids, self.table, sparse=self.sparse)
        else:
            rows = functional.embedding_bag(
                batch.ids, self.table, batch.offsets, mode="sum", sparse=self.sparse
            )
        hidden = first = torch.cat([rows.view(len(batch.label), -1), self.bottom(batch.dense)], 1)
        for cross in self.crosses:
            hidden = torch.addcmul(hidden, first, cross(hidden))
        return self.top(hidden).squeeze(1)


def measure(
    args: argparse.Namespace, data: list[list[Batch]], precision: str, gradient: str
) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest" if precision == "f32" else "high")
    with torch.device(args.device):
        network, (train, test) = Network(args.workload, gradient == "sparse"), data
    # One optimizer each, since a sparse gradient would take the layers off the batched path.
    layers = [it for it in network.parameters() if it is not network.table]
    optimizers = [
        torch.optim.Adagrad(
            parameters,
            lr=args.learning_rate,
            initial_accumulator_value=args.initial_accumulator,
            eps=workloads.EPSILON,
        )
        for parameters in ([network.table], layers)
    ]

    def logits(batch: Batch) -> Tensor:
        kind = torch.device(args.device).type
        with torch.autocast(kind, torch.bfloat16, enabled=precision == "bf16"):
            return network(batch).float()

    def run_epoch() -> None:
        for batch in train:
            functional.binary_cross_entropy_with_logits(logits(batch), batch.label).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        # Reading a weight waits for everything that is queued.
        layers[-1].item()

    run_epoch()
    with torch.no_grad():
        scores = torch.cat([logits(batch) for batch in test]).cpu()
    test_auc = auc(torch.cat([batch.label for batch in test]).cpu().numpy(), scores.numpy())
    stopwatch, rows = Stopwatch(), 0
    while rows == 0 or stopwatch.read().seconds < args.seconds:
        run_epoch()
        rows += sum(len(batch.label) for batch in train)
    peer, cost = f"torch-{torch.__version__}", stopwatch.read()
    emit(peer, args.workload, rows, cost, test_auc, precision=precision, gradient=gradient)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the workload's directory")
    parser.add_argument("--workload", choices=MODELS, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    parser.add_argument("--initial-accumulator", type=float, required=True)
    parser.add_argument("--precisions", nargs="+", choices=["f32", "tf32", "bf16"], required=True)
    parser.add_argument("--seconds", type=float, default=2, help="timed, after an untimed epoch")
    args = parser.parse_args()
    data = [load(args.data / f"{it}.npz", args.batch, args.device) for it in ("train", "test")]
    for precision in args.precisions:
        for gradient in ("dense", "sparse"):
            measure(args, data, precision, gradient)


if __name__ == "__main__":
    main()
