"""Time eager PyTorch on one device, on tensors that are already parsed and already there."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from report import Stopwatch, auc, emit
from torch_peer import load
from workloads import EPSILON, MODELS, Model


class Network(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Model, sparse: bool) -> None:
        super().__init__()
        rows, matrices = model.initial_weights()
        table = torch.from_numpy(rows)
        self.table = nn.Embedding.from_pretrained(table, freeze=False, sparse=sparse)
        self.layers = nn.ModuleList(nn.Linear(*matrix.shape) for matrix in matrices)
        for layer, matrix in zip(self.layers, matrices):
            layer.weight.data.copy_(torch.from_numpy(matrix.T))
            layer.bias.data.zero_()

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        hidden = torch.cat([self.table(ids).flatten(1), dense], 1)
        for layer in self.layers[:-1]:
            hidden = layer(hidden).relu_()
        return self.layers[-1](hidden).squeeze(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory written by make_data.py")
    parser.add_argument("--device", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True, help="timed, after one that is not")
    parser.add_argument("--gradient", choices=["sparse", "dense"], required=True)
    parser.add_argument("--tf32", action="store_true")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high" if args.tf32 else "highest")

    model = MODELS["dnn-400"]
    network = Network(model, args.gradient == "sparse").to(args.device)
    # One optimizer each, since a sparse gradient would take the layers off the batched path.
    optimizers = [
        torch.optim.Adagrad(
            part.parameters(),
            lr=model.learning_rate,
            initial_accumulator_value=model.initial_accumulator,
            eps=EPSILON,
        )
        for part in (network.table, network.layers)
    ]
    train = [column.to(args.device) for column in load(args.data / "train.npz")]

    def run_epochs(count: int) -> None:
        for _ in range(count):
            for label, dense, ids in zip(*(column.split(args.batch) for column in train)):
                loss = functional.binary_cross_entropy_with_logits(network(dense, ids), label)
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        # Reading a weight waits for everything that is queued.
        network.layers[-1].bias.item()

    run_epochs(1)
    label, dense, ids = load(args.data / "test.npz")
    with torch.no_grad():
        scores = network(dense.to(args.device), ids.to(args.device)).cpu()
    stopwatch = Stopwatch()
    run_epochs(args.epochs)
    cost, rows = stopwatch.read(), args.epochs * len(train[0])
    emit(f"torch-{torch.__version__}", "dnn-400", rows, cost, auc(label.numpy(), scores.numpy()))


if __name__ == "__main__":
    main()
