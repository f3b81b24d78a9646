"""Time PyTorch's DistributedDataParallel on gloo, over loopback, on tensors that are parsed."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from report import Stopwatch, auc, emit
from torch_peer import Trainer, load
from workloads import BATCH, MODELS, Model

RANKS = 2


class Network(nn.Module):  # type: ignore[misc]
    """The stock trainer's parameters, as a module whose table has sparse gradients."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.trainer = Trainer(model, stock_update=True)
        self.layers = nn.ModuleList(self.trainer.layers)
        self.table = nn.Embedding.from_pretrained(self.trainer.table, freeze=False, sparse=True)
        self.trainer.optimizers[1] = self.trainer.adagrad(self.table.parameters(), fused=False)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        return self.trainer.logits(self.table(ids), dense)


def run_rank(rank: int, data: Path, workload: str, meeting: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    network, split = Network(MODELS[workload]), load(data / "train.npz")
    parallel = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    batches = list(zip(*(column.tensor_split(RANKS)[rank].split(BATCH) for column in split)))

    def step(label: Tensor, dense: Tensor, ids: Tensor) -> None:
        functional.binary_cross_entropy_with_logits(parallel(dense, ids), label).backward()
        for optimizer in network.trainer.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    # The first step's lazy imports and bucket set-up stay outside the timing.
    step(*batches[0])
    stopwatch = Stopwatch()
    for batch in batches[1:]:
        step(*batch)
    cost = stopwatch.read()
    distributed.destroy_process_group()
    if rank == 0:
        label, dense, ids = load(data / "test.npz")
        with torch.no_grad():
            test_auc = auc(label.numpy(), network(dense, ids).numpy())
        rows = len(split[0]) - RANKS * BATCH
        emit(f"torch-{torch.__version__}", workload, rows, cost, test_auc, parallel="ddp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory written by make_data.py")
    parser.add_argument("--workload", choices=MODELS, required=True)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        job = (args.data, args.workload, f"{scratch}/meeting")
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(rank, *job)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")


if __name__ == "__main__":
    main()
