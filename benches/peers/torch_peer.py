"""Time PyTorch on tensors that are already parsed: an upper bound that pays only for compute."""

from __future__ import annotations

import argparse
import multiprocessing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from report import Cost, Stopwatch, auc, emit
from torch import Tensor, nn
from torch.nn import functional
from workloads import BATCH, EPSILON, MODELS, SLOTS, Model

Split = tuple[Tensor, Tensor, Tensor]  # label, dense, ids


class Trainer:
    """Parameters and Adagrad state, in shared memory so that forked workers run Hogwild."""

    def __init__(self, model: Model, stock_update: bool) -> None:
        rows, matrices = model.initial_weights()
        self.model = model
        self.stock_update = stock_update
        self.table = torch.from_numpy(rows).share_memory_().requires_grad_(stock_update)
        self.layers = [nn.Linear(*matrix.shape) for matrix in matrices]
        for layer, matrix in zip(self.layers, matrices):
            layer.weight.data.copy_(torch.from_numpy(matrix.T))
            layer.bias.data.zero_()
            layer.share_memory()
        dense = [p for layer in self.layers for p in layer.parameters()]
        self.optimizers = [self._adagrad(dense, fused=True)]
        if stock_update:
            self.optimizers.append(self._adagrad([self.table], fused=False))
        else:
            self.accumulator = torch.full_like(self.table, model.initial_accumulator)
            self.accumulator.share_memory_()
            self.election = torch.from_numpy(np.zeros(len(rows), np.int32))  # Private per worker.

    def _adagrad(self, parameters: Any, *, fused: bool) -> torch.optim.Adagrad:
        optimizer = torch.optim.Adagrad(
            parameters,
            lr=self.model.learning_rate,
            initial_accumulator_value=self.model.initial_accumulator,
            eps=EPSILON,
            fused=fused,
        )
        optimizer.share_memory()
        return optimizer

    def logits(self, embedded: Tensor, dense: Tensor) -> Tensor:
        embedded = embedded.view(-1, SLOTS * self.model.dim)
        if not self.model.hidden:
            return self.layers[0](dense).squeeze(1) + embedded.sum(1)
        hidden = torch.cat([embedded, dense], 1)
        for layer in self.layers[:-1]:
            hidden = layer(hidden).relu_()
        return self.layers[-1](hidden).squeeze(1)

    def step(self, label: Tensor, dense: Tensor, ids: Tensor) -> None:
        ids = ids.view(-1)
        if self.stock_update:
            embedded = functional.embedding(ids, self.table, sparse=True)
        else:
            embedded = self.table.index_select(0, ids).requires_grad_()
        functional.binary_cross_entropy_with_logits(self.logits(embedded, dense), label).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if not self.stock_update:
            assert embedded.grad is not None
            self._update_rows(ids, embedded.grad)

    def _update_rows(self, ids: Tensor, gradients: Tensor) -> None:
        """The arithmetic of optim.Adagrad on a sparse gradient, without sparse tensors."""
        table, accumulator = self.table, self.accumulator
        if self.model.dim == 1:
            table, accumulator, gradients = table.view(-1), accumulator.view(-1), gradients.view(-1)
        # Elect one position per distinct id and sum into it; this is faster than sorting.
        positions = torch.arange(len(ids), dtype=torch.int32)
        elected = self.election.scatter_(0, ids, positions).index_select(0, ids)
        winners = (elected == positions).nonzero().view(-1)
        rows = ids.index_select(0, winners)
        merged = torch.zeros_like(gradients).index_add_(0, elected.long(), gradients)
        merged = merged.index_select(0, winners)
        squares = accumulator.index_select(0, rows).addcmul_(merged, merged)
        accumulator.index_copy_(0, rows, squares)
        values = table.index_select(0, rows)
        values.addcdiv_(merged, squares.sqrt_().add_(EPSILON), value=-self.model.learning_rate)
        table.index_copy_(0, rows, values)


def load(path: Path) -> Split:
    arrays = np.load(path)
    label, dense, ids = (torch.from_numpy(arrays[name]) for name in ("label", "dense", "ids"))
    return label, dense, ids.long()


def train(trainer: Trainer, split: Split, worker: int, workers: int) -> None:
    """One pass over this worker's contiguous share of the rows."""
    share = (column.tensor_split(workers)[worker] for column in split)
    for batch in zip(*(column.split(BATCH) for column in share)):
        trainer.step(*batch)


def train_hogwild(trainer: Trainer, split: Split, workers: int) -> Cost:
    """This process is worker 0; the others are forks of it."""
    context = multiprocessing.get_context("fork")
    stopwatch = Stopwatch()
    others = [
        context.Process(target=train, args=(trainer, split, worker, workers))
        for worker in range(1, workers)
    ]
    for process in others:
        process.start()
    train(trainer, split, 0, workers)
    for process in others:
        process.join()
        if process.exitcode:
            raise SystemExit(f"a worker exited with status {process.exitcode}")
    return stopwatch.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory written by make_data.py")
    parser.add_argument("--workload", choices=MODELS, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--parallel", choices=["hogwild", "intra-op"], default="hogwild")
    parser.add_argument("--update", choices=["tuned", "stock"], default="tuned")
    args = parser.parse_args()
    workers = args.threads if args.parallel == "hogwild" else 1
    torch.set_num_threads(args.threads // workers)
    torch.set_flush_denormal(True)

    model, stock_update = MODELS[args.workload], args.update == "stock"
    split = load(args.data / "train.npz")
    # Lazy imports and kernel set-up happen on a throwaway model, outside the timing.
    Trainer(model, stock_update).step(*(column[:BATCH] for column in split))
    trainer = Trainer(model, stock_update)
    cost = train_hogwild(trainer, split, workers)

    label, dense, ids = load(args.data / "test.npz")
    with torch.no_grad():
        test_auc = auc(label.numpy(), trainer.logits(trainer.table[ids], dense).numpy())
    details = {"threads": args.threads, "parallel": args.parallel, "update": args.update}
    emit(f"torch-{torch.__version__}", args.workload, len(split[0]), cost, test_auc, **details)


if __name__ == "__main__":
    main()
